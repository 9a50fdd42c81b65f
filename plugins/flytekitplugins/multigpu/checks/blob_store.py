"""The place for the task's files and checkpoints can be written, which otherwise shows only when training is over."""

from __future__ import annotations

from ..gang.health import Finding
from ..storage import blobs
from .base import Context, describe, failed, passed, skipped

_REFUSALS = ("PermissionError", "FileNotFoundError", "NotADirectoryError", "FileExistsError", "NoCredentialsError")
_REFUSAL_WORDS = ("Forbidden", "AuthorizationPermissionMismatch", "Read-only file system", "No space left")


def check(context: Context) -> Finding:
    if not context.blob_prefix:
        return skipped("no prefix was given")
    try:
        blobs.probe(context.blob_prefix)
    except Exception as error:
        return judge(context, describe(error))
    return judge(context, None)


def judge(context: Context, error: str | None) -> Finding:
    """Only a refusal fails the pod: an outage may be over long before the task writes."""
    if error is None:
        return passed(f"{context.blob_prefix} can be written")
    refused = error.startswith(_REFUSALS) or any(words in error for words in _REFUSAL_WORDS)
    return failed(
        f"{context.blob_prefix} cannot be written: {error}",
        "check the execution's raw output prefix, and the rights of the pod's service account.",
        only_warn=context.tolerant or not refused,
    )

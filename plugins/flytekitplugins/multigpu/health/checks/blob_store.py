"""The pod has the rights that it needs in the blob store, which otherwise shows only when training is over."""

from __future__ import annotations

import json

from ...storage import blobs
from ...storage.errors import Refused, StoreError
from ..core.messages import Finding
from .base import Context, failed, passed, skipped

_REMEDY = "check the prefix, and the rights of the pod's service account."
# What the pod cannot do, and what to grant.
_RIGHTS = {
    "read": ("read objects", "s3:GetObject, or storage.objects.get"),
    "read-missing": ("tell that an object is missing", "s3:ListBucket, or storage.objects.get"),
    "list": ("list objects, which checkpoints need", "s3:ListBucket, or storage.objects.list"),
    "overwrite": ("replace an object", "s3:PutObject, or storage.objects.delete"),
    "delete": ("delete objects, so old checkpoints would pile up", "s3:DeleteObject, or storage.objects.delete"),
}


def check(context: Context) -> Finding:
    if not context.blob_prefix:
        return skipped("no prefix was given")
    try:
        return judge_probe(context, context.blob_prefix, blobs.probe(context.blob_prefix))
    except StoreError as error:
        return judge_probe(context, context.blob_prefix, error)


def judge_probe(context: Context, prefix: str, probed: str | StoreError, *, holds_outputs: bool = False) -> Finding:
    """`probed` is what `blobs.probe` returned or raised. An outage only warns: it may be over before the task writes.

    Every job writes, and reads its outputs back before it publishes them. Some jobs need no other right.
    """
    if isinstance(probed, StoreError):
        only_warn = context.tolerant or not isinstance(probed, Refused)
        return failed(f"{prefix} cannot be written: {probed}", _REMEDY, only_warn=only_warn)
    lacking: dict[str, str] = json.loads(probed)
    if not lacking:
        return passed(f"{prefix} can be written, read, listed and cleared")
    reasons = "; ".join(f"{_RIGHTS[right][0]} ({reason})" for right, reason in lacking.items())
    grants = "; ".join(_RIGHTS[right][1] for right in lacking)
    return failed(
        f"under {prefix}, this pod cannot {reasons}",
        f"grant its service account {grants}. On Azure, the role is Storage Blob Data Contributor.",
        only_warn=context.tolerant or not (holds_outputs and "read" in lacking),
    )

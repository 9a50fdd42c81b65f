"""Reads from a remote store with flytekit's settings. The only module here that imports flytekit."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from typing import Any

from .address import redact

_REQUEST_SIZE = 16 * 2**20
_LASTING_HTTP_STATUSES = (400, 401, 403, 404, 410)


class StoreError(Exception):
    """A failed read, with no secret in its text."""

    def __init__(self, cause: str, *, is_passing: bool) -> None:
        super().__init__(cause)
        self.is_passing = is_passing


def read_remote(uri: str) -> Iterator[bytes]:
    """Yields the object's bytes. Raises `StoreError`."""
    try:
        with _open(uri) as stream:
            while chunk := stream.read(_REQUEST_SIZE):
                yield chunk
    except Exception as error:
        raise _classify(error) from None  # Not chained: the original may quote a signed URL.


def _open(uri: str) -> Any:
    # FileAccessProvider.get_data would log the whole URL, and could not stop at a size limit.
    file_access = _file_access()
    is_http = uri.startswith(("http://", "https://"))
    options = {"block_size": 0} if is_http else {"cache_type": "none"}
    store = file_access.get_filesystem_for_path(uri)
    store.invalidate_cache()
    try:
        return store.open(uri, "rb", **options)
    except PermissionError as refusal:
        try:  # As flytekit does: a public bucket may refuse credentials that it does not know.
            return file_access.get_filesystem_for_path(uri, anonymous=True).open(uri, "rb", **options)
        except Exception:
            raise refusal from None


def _file_access() -> Any:
    was_collecting = gc.isenabled()
    gc.disable()  # The import makes much that lives on and little garbage, so collecting only slows it.
    try:
        from flytekit import FlyteContextManager
    finally:
        if was_collecting:
            gc.enable()
    return FlyteContextManager.current_context().file_access


def _classify(error: BaseException) -> StoreError:
    # fsspec reports every HTTP failure as a missing file; the cause tells them apart.
    cause = error.__cause__ or error
    if type(cause).__module__.startswith("aiohttp"):
        error, is_passing = cause, getattr(cause, "status", None) not in _LASTING_HTTP_STATUSES
    else:
        is_passing = not isinstance(error, (FileNotFoundError, PermissionError, ImportError, ValueError))
    return StoreError(redact(f"{type(error).__name__}: {error}"), is_passing=is_passing)

"""Reads a bundle from a remote store or a web server, with flytekit's settings."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ..storage.connections import new_filesystem
from ..storage.store import classified

_REQUEST_SIZE = 16 * 2**20


def read_remote(uri: str) -> Iterator[bytes]:
    """Yields the object's bytes. Raises `StoreError`."""
    with classified(), _open(uri) as stream:
        while chunk := stream.read(_REQUEST_SIZE):
            yield chunk


def _open(uri: str) -> Any:
    # FileAccessProvider.get_data would log the whole URL, and could not stop at a size limit.
    if uri.startswith(("http://", "https://")):
        return new_filesystem(uri).open(uri, "rb", block_size=0)
    try:
        return new_filesystem(uri).open(uri, "rb", cache_type="none")
    except PermissionError as refusal:
        try:  # As flytekit does: a public bucket may refuse credentials that it does not know.
            return new_filesystem(uri, anonymous=True).open(uri, "rb", cache_type="none")
        except Exception:
            raise refusal from None

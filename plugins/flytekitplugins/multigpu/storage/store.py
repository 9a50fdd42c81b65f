"""What each kind of store has to do by itself. Everything else is in `blobs`."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Iterator

from .errors import classify
from .transfer import Transfer

ABSENT = "absent"
"""The version of an object that does not exist."""
BINARY = "application/octet-stream"


class Store(abc.ABC):
    """Each method tries once, takes names as plain text, and raises a StoreError for a fault of the store."""

    @abc.abstractmethod
    def get(self, uri: str) -> tuple[bytes, str]:
        """The object and its version."""

    @abc.abstractmethod
    def put(self, uri: str, data: bytes, content_type: str = "", if_version: str | None = None) -> str:
        """Returns the new version. With `if_version`, raises Changed or Unsupported rather than write over another."""

    @abc.abstractmethod
    def delete(self, uri: str) -> None:
        """May raise Missing."""

    @abc.abstractmethod
    def list(self, prefix: str, *, deep: bool) -> dict[str, int]:
        """Sizes by path from `prefix`: of all objects if `deep`, and otherwise of its own objects and folders."""

    @abc.abstractmethod
    def upload(self, transfer: Transfer, uri: str) -> None: ...

    @abc.abstractmethod
    def download(self, uri: str, transfer: Transfer) -> None: ...

    def delete_folder(self, prefix: str) -> None:  # noqa: B027
        """Removes what remains of a prefix without its objects. In a bucket, nothing does."""


@contextlib.contextmanager
def classified() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise classify(error) from None  # Not chained: the original may quote a signed URL.

"""Finds the store for an address. The Workload sets up a remote one, because bare fsspec lacks its settings."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import Any

from ..protocol.workload import workload
from .errors import Refused
from .folder import Folder
from .store import Store, classified
from .streams import Streams

_stores: dict[tuple[object, ...], Store] = {}
_connecting = threading.RLock()  # Also, the SDK's import is not safe from several threads at once.


def is_local(uri: str) -> bool:
    return uri.startswith("file://") or "://" not in uri


@contextlib.contextmanager
def store_for(uri: str) -> Iterator[Store]:
    """A refusal ends the connection: the libraries look for credentials only once, and these can come late."""
    if not uri:
        raise Refused("the address is empty")
    with classified(), _connecting:
        key = (os.getpid(), *(() if is_local(uri) else (uri.partition("://")[0], workload().store_settings())))
        store = _stores.get(key) or _stores.setdefault(key, _connect(uri))
    try:
        yield store
    except Refused:
        _stores.pop(key, None)
        raise


def new_filesystem(uri: str, *, anonymous: bool = False) -> Any:
    """An fsspec file system that shares neither credentials nor a cache with any other."""
    with _connecting:
        filesystem = workload().filesystem(uri, anonymous=anonymous)
    if uri.startswith(("s3://", "s3a://")):
        from .s3 import configure

        configure(filesystem)
    return filesystem


def _connect(uri: str) -> Store:
    if is_local(uri):
        return Folder()
    filesystem = new_filesystem(uri)
    match uri.partition("://")[0]:
        case "s3" | "s3a":
            from .s3 import S3

            return S3(filesystem)
        case "gs" | "gcs":
            from .gcs import Gcs

            return Gcs(filesystem)
        case "abfs" | "abfss" | "az":
            from .azure import Azure

            return Azure(filesystem)
    return Streams(filesystem)


def load_libraries(uri: str) -> None:
    """For a process that is about to use the store from threads, or under a deadline."""
    if not is_local(uri):
        with _connecting:
            workload().store_settings()


def _unlock_in_child() -> None:
    global _connecting
    _connecting = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_in_child)

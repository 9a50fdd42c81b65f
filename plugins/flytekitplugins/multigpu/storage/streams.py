"""Stores whose objects are opened like files. As it stands, any fsspec file system that has no module of its own."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import IO, Any

from .errors import Unsupported
from .store import Store, classified
from .transfer import CHUNK_SIZE, Transfer


class Streams(Store):
    def __init__(self, filesystem: Any) -> None:
        self.filesystem = filesystem

    def get(self, uri: str) -> tuple[bytes, str]:
        with classified(), self.reading(uri) as stream:
            data = stream.read()
        return data, version_of(data)

    def put(self, uri: str, data: bytes, content_type: str = "", if_version: str | None = None) -> str:
        with classified(), self.writing(uri, if_version) as stream:
            stream.write(data)
        return version_of(data)

    def delete(self, uri: str) -> None:
        with classified():
            self.filesystem.rm_file(self.filesystem._strip_protocol(uri))

    def list(self, prefix: str, *, deep: bool) -> dict[str, int]:
        start = self.filesystem._strip_protocol(prefix).rstrip("/") + "/"
        found: dict[str, int] = {}
        folders = [start]
        with classified():
            self.filesystem.invalidate_cache()
            # Not `find`, which takes a folder that it cannot list for an empty one.
            for folder in folders:
                with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                    for entry in self.filesystem.ls(folder, detail=True):
                        name = entry["name"].rstrip("/")
                        if name.startswith(folder) and deep and entry["type"] == "directory":
                            folders.append(f"{name}/")
                        elif name.startswith(folder):
                            found[name.removeprefix(start)] = entry["size"] or 0
        return found

    def upload(self, transfer: Transfer, uri: str) -> None:
        with _using(self.writing(uri, None)) as stream:
            for chunk in transfer.whole().chunks():
                with classified():
                    stream.write(chunk)
                transfer.report()

    def download(self, uri: str, transfer: Transfer) -> None:
        with _using(self.reading(uri)) as stream:
            with classified():
                size = self.size(uri, stream)
            transfer.open_to_write(size)
            part = transfer.whole()
            while True:
                with classified():
                    chunk = stream.read(CHUNK_SIZE)
                if not chunk:
                    return part.check_received()
                part.receive(chunk)
                transfer.report()

    def size(self, uri: str, stream: IO[bytes]) -> int:
        return int(self.filesystem.size(uri))

    @contextlib.contextmanager
    def reading(self, uri: str) -> Iterator[IO[bytes]]:
        self.filesystem.invalidate_cache()
        with self.filesystem.open(uri, "rb") as stream:
            yield stream

    @contextlib.contextmanager
    def writing(self, uri: str, if_version: str | None) -> Iterator[IO[bytes]]:
        if if_version is not None:
            raise Unsupported(f"{uri.partition('://')[0]}:// has no conditional writes")
        self.filesystem.makedirs(self.filesystem._parent(uri), exist_ok=True)
        with self.filesystem.open(uri, "wb") as stream:
            yield stream


def version_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


@contextlib.contextmanager
def _using(opening: AbstractContextManager[IO[bytes]]) -> Iterator[IO[bytes]]:
    """Opening and closing are the store's work. What the block raises stays as it is."""
    with classified():
        stream = opening.__enter__()
    try:
        yield stream
    except BaseException as error:
        with contextlib.suppress(Exception):
            opening.__exit__(type(error), error, error.__traceback__)
        raise
    with classified():
        opening.__exit__(None, None, None)

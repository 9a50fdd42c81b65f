"""The local side of an upload or download. Bytes pass between file and store in small chunks, never as a whole part."""

from __future__ import annotations

import contextlib
import errno
import io
import os
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from pathlib import Path
from typing import NoReturn

from .errors import Unavailable

Progress = Callable[[int], object]

MIB = 2**20
CHUNK_SIZE = MIB // 4
_MOST_PARTS = 10_000


class Transfer:
    """One file on its way. Its parts may move in any thread; `report` is for the thread that asked for the transfer."""

    def __init__(self, path: Path, on_progress: Progress | None) -> None:
        self.path = path
        self.size = 0
        self.fault: OSError | None = None
        """What went wrong with the file. A library that meets it would pass it off as a fault of the network."""
        self._on_progress = on_progress
        self._unreported = 0
        self._counting = threading.Lock()
        self._file: io.FileIO | None = None

    def open_to_read(self) -> None:
        self._file = io.FileIO(self.path)
        self.size = os.fstat(self._file.fileno()).st_size

    def open_to_write(self, size: int) -> None:
        self._file = io.FileIO(self.path, "w")
        self.size = size

    def __enter__(self) -> Transfer:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if self._file is None:
            return
        is_partial = failure and self._file.writable()
        self._file.close()
        if is_partial and self.path.is_file():  # With its parts out of order, it could have the right size.
            with contextlib.suppress(OSError):
                self.path.unlink()

    def parts(self, least_size: int) -> list[Part]:
        """They grow for a huge file, since S3 takes only so many."""
        size = max(least_size, -(-self.size // (_MOST_PARTS * MIB)) * MIB)
        starts = enumerate(range(0, self.size, size), 1)
        return [Part(self, number, start, min(size, self.size - start)) for number, start in starts]

    def whole(self) -> Part:
        return Part(self, 1, 0, self.size)

    def count(self, moved: int) -> None:
        with self._counting:
            self._unreported += moved

    def report(self) -> None:
        with self._counting:
            moved, self._unreported = self._unreported, 0
        if moved and self._on_progress:
            self._on_progress(moved)

    def read_at(self, offset: int, size: int) -> bytes:
        assert self._file
        try:
            if data := os.pread(self._file.fileno(), size, offset):
                return data
            raise OSError(errno.EIO, "The file became shorter during its upload")
        except OSError as error:
            self._fail(error)

    def write_at(self, offset: int, data: bytes) -> None:
        assert self._file
        try:
            while data:
                written = os.pwrite(self._file.fileno(), data, offset)
                data, offset = data[written:], offset + written
        except OSError as error:
            self._fail(error)

    def _fail(self, error: OSError) -> NoReturn:
        error.filename = str(self.path)
        self.fault = error
        raise error


class Part:
    """A range of the file, as a stream. What a second try moves again is not counted again.

    It is no IOBase, which aiohttp would read through an executor: slowly, and not at all once Python is exiting.
    """

    def __init__(self, transfer: Transfer, number: int, start: int, size: int) -> None:
        self.number, self.start, self.size = number, start, size
        self.last = start + size - 1
        self.is_counting = True
        """False while a library reads the part only for a checksum."""
        self.position = 0
        self._transfer = transfer
        self._counted = 0

    def tell(self) -> int:
        return self.position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self.position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self.position, os.SEEK_END: self.size}[whence]
        return self.position

    def read(self, size: int | None = -1) -> bytes:
        if size is None or size < 0:
            return b"".join(self.chunks())
        size = min(size, self.size - self.position)
        data = self._transfer.read_at(self.start + self.position, size) if size > 0 else b""
        self._advance(len(data))
        return data

    def chunks(self) -> Iterator[bytes]:
        while chunk := self.read(CHUNK_SIZE):
            yield chunk

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for chunk in self.chunks():
            yield chunk

    def receive(self, data: bytes) -> None:
        if self.position + len(data) > self.size:
            raise Unavailable("the store sent more bytes than it was asked for")
        self._transfer.write_at(self.start + self.position, data)
        self._advance(len(data))

    def check_received(self) -> None:
        if self.position != self.size:
            raise Unavailable(f"the store sent {self.position} bytes of {self.size}")

    def _advance(self, count: int) -> None:
        self.position += count
        if self.is_counting and (new := self.position - self._counted) > 0:
            self._counted = self.position
            self._transfer.count(new)

"""A local or mounted folder: fsspec's local file system, with atomic and conditional writes added."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import secrets
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from .errors import Changed, Missing, Unavailable, Unsupported
from .store import ABSENT, classified
from .streams import Streams

_OWN_FILE = re.compile(r"\.draft-([0-9a-f]{16}|lock)")
_NOT_SUPPORTED = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS, errno.ENOLCK)
_NO_SUCH_OBJECT = (FileNotFoundError, NotADirectoryError, IsADirectoryError)
_LOCK_TIMEOUT = 5.0


def path_of(uri: str) -> Path:
    return Path(uri.removeprefix("file://"))


class Folder(Streams):
    def __init__(self) -> None:
        from fsspec.implementations.local import LocalFileSystem

        super().__init__(LocalFileSystem())

    def delete(self, uri: str) -> None:
        with classified(), contextlib.suppress(*_NO_SUCH_OBJECT):
            path_of(uri).unlink()

    def list(self, prefix: str, *, deep: bool) -> dict[str, int]:
        found = super().list(str(path_of(prefix).absolute()), deep=deep)
        return {name: size for name, size in found.items() if not _OWN_FILE.fullmatch(name.rpartition("/")[2])}

    def delete_folder(self, prefix: str) -> None:
        shutil.rmtree(path_of(prefix), ignore_errors=True)

    def size(self, uri: str, stream: IO[bytes]) -> int:
        return os.fstat(stream.fileno()).st_size

    @contextlib.contextmanager
    def reading(self, uri: str) -> Iterator[IO[bytes]]:
        try:
            stream = path_of(uri).open("rb")
        except _NO_SUCH_OBJECT:
            raise Missing(f"there is no file {uri}") from None
        with stream:
            yield stream

    @contextlib.contextmanager
    def writing(self, uri: str, if_version: str | None) -> Iterator[IO[bytes]]:
        path = path_of(uri)
        draft = path.with_name(f".draft-{secrets.token_hex(8)}")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with draft.open("xb") as stream:
                yield stream
            self._publish(draft, path, if_version)
        except FileNotFoundError:
            raise Unavailable(f"the folder {path.parent} is gone") from None
        finally:
            with contextlib.suppress(OSError):
                draft.unlink()

    def _publish(self, draft: Path, path: Path, if_version: str | None) -> None:
        if if_version is None:
            os.replace(draft, path)
        elif if_version == ABSENT:
            try:
                with _if_supported("hard links"):
                    os.link(draft, path)
            except FileExistsError:
                raise Changed(f"{path} exists") from None
        else:
            with _locked(path.with_name(".draft-lock")):
                if self.get(str(path))[1] != if_version:
                    raise Changed(f"{path} has changed")
                os.replace(draft, path)


@contextlib.contextmanager
def _if_supported(feature: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in _NOT_SUPPORTED:
            raise Unsupported(f"this file system has no {feature}") from None
        raise


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    import fcntl

    deadline = time.monotonic() + _LOCK_TIMEOUT
    with path.open("a") as lock:
        while True:
            with contextlib.suppress(BlockingIOError), _if_supported("locks"):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            if time.monotonic() > deadline:
                raise Unavailable(f"another process holds {path}")
            time.sleep(0.005)
        yield

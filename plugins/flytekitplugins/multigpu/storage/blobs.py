"""Objects in the blob store. Remote ones go through flytekit, because bare fsspec lacks Flyte's S3 settings."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import os
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from .errors import Changed, Missing, Unsupported, classify

Progress = Callable[[int], object]


@contextlib.contextmanager
def _classified() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise classify(error) from None


def local_path(uri: str) -> Path | None:
    if uri.startswith("file://") or "://" not in uri:
        return Path(uri.removeprefix("file://"))
    return None


def join(prefix: str, *names: str) -> str:
    return "/".join([prefix.rstrip("/"), *names])


def filesystem(uri: str) -> Any:
    """The fsspec file system for `uri`. This imports flytekit, so the agent's own process never calls it."""
    from flytekit.core.data_persistence import default_local_file_access_provider

    return default_local_file_access_provider.get_filesystem_for_path(uri)


@_classified()
def read(uri: str) -> bytes | None:
    """None if there is no such object."""
    try:
        return path.read_bytes() if (path := local_path(uri)) else bytes(filesystem(uri).cat_file(uri))
    except FileNotFoundError:
        return None


@_classified()
def write(uri: str, data: bytes, content_type: str = "") -> None:
    """Readers see the old object or the new one, never a part."""
    if path := local_path(uri):
        os.replace(_draft(path, data), path)
    else:
        option = {"s3": "ContentType", "gs": "content_type"}.get(uri.partition("://")[0])
        filesystem(uri).pipe_file(uri, data, **({option: content_type} if option and content_type else {}))


@_classified()
def create(uri: str, data: bytes) -> bytes:
    """Writes the object unless it exists, and returns what it then holds: of many who try, the first wins."""
    if (existing := read(uri)) is not None:
        return existing
    try:
        if path := local_path(uri):
            draft = _draft(path, data)
            try:
                os.link(draft, path)
            finally:
                draft.unlink()
        else:
            filesystem(uri).pipe_file(uri, data, mode="create")
        return data
    except Exception:
        # Either another writer won, or this store has no conditional write and check-then-write must do.
        if read(uri) is None:
            write(uri, data)
    return read(uri) or data


@_classified()
def probe(prefix: str) -> None:
    """Raises unless an object can be written under `prefix`. It is removed again, where the store allows that."""
    uri = join(prefix, f"_multigpu-probe-{secrets.token_hex(8)}")
    write(uri, b"probe")
    with contextlib.suppress(Exception):
        if path := local_path(uri):
            path.unlink()
        else:
            filesystem(uri).rm_file(uri)


@_classified()
def names(prefix: str) -> list[str]:
    """The names directly under `prefix`."""
    with contextlib.suppress(FileNotFoundError):
        if path := local_path(prefix):
            return sorted(name for name in os.listdir(path) if not name.startswith(".draft-"))
        store = filesystem(prefix)
        store.invalidate_cache()
        return sorted(name.rstrip("/").rpartition("/")[2] for name in store.ls(prefix, detail=False))
    return []


def read_many(uris: Iterable[str]) -> list[bytes | None]:
    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(read, uris))


@_classified()
def read_with_version(uri: str) -> tuple[bytes, str] | None:
    """None if there is no such object."""
    if not uri.startswith("s3://"):
        data = read(uri)
        return None if data is None else (data, hashlib.sha256(data).hexdigest())
    try:
        with filesystem(uri).open(uri, "rb") as stream:
            return stream.read(), stream.details["ETag"]
    except FileNotFoundError:
        return None


@_classified()
def replace(uri: str, data: bytes, version: str) -> str:
    """Writes the object if it still has `version`, and returns the new one. Raises Changed or Unsupported."""
    if path := local_path(uri):
        with open(path.with_name(".draft-lock"), "a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if (found := read_with_version(uri)) is None or found[1] != version:
                raise Changed(uri)
            write(uri, data)
        return hashlib.sha256(data).hexdigest()
    if not uri.startswith("s3://"):
        raise Unsupported(uri)
    try:
        return str(filesystem(uri).pipe_file(uri, data, IfMatch=version)["ETag"])
    except OSError as error:
        if isinstance(error, FileNotFoundError) or "PreconditionFailed" in str(error.__cause__):
            raise Changed(uri) from None
        raise


def creates_atomically(prefix: str) -> bool:
    """Whether `create` under `prefix` is decided by the store, and not by check-then-write."""
    return local_path(prefix) is not None or prefix.startswith(("s3://", "gs://", "abfs"))


def upload(file: Path, uri: str, on_progress: Progress | None = None) -> None:
    """`on_progress` gets the number of bytes that have moved since its last call."""
    file.open("rb").close()
    with _classified():
        if path := local_path(uri):
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, path)
        else:
            filesystem(uri).put_file(str(file), uri)
    if on_progress:
        on_progress(file.stat().st_size)


def download(uri: str, file: Path, on_progress: Progress | None = None) -> None:
    if path := local_path(uri):
        if not path.exists():
            raise Missing(uri)
        shutil.copyfile(path, file)
    else:
        with _classified():
            filesystem(uri).get_file(uri, str(file))
    if on_progress:
        on_progress(file.stat().st_size)


@_classified()
def sizes(prefix: str) -> dict[str, int]:
    """The size of every object under `prefix`, by its path from there."""
    if path := local_path(prefix):
        found = {}
        for file in (Path(folder, name) for folder, _, files in os.walk(path) for name in files):
            with contextlib.suppress(FileNotFoundError):
                found[file.relative_to(path).as_posix()] = file.stat().st_size
        return found
    store = filesystem(prefix)
    store.invalidate_cache()
    start = store._strip_protocol(prefix).rstrip("/") + "/"
    listed = store.find(prefix, detail=True).items()
    return {name.removeprefix(start): info["size"] for name, info in listed if name.startswith(start)}


@_classified()
def remove(uri: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        if path := local_path(uri):
            path.unlink()
        else:
            filesystem(uri).rm_file(uri)


@_classified()
def remove_all(prefix: str) -> None:
    if path := local_path(prefix):
        shutil.rmtree(path, ignore_errors=True)
    else:
        for name in sizes(prefix):  # One by one, since fsspec's `rm` reads names as patterns.
            remove(join(prefix, name))


def _draft(path: Path, data: bytes) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".draft-{secrets.token_hex(8)}")
    draft.write_bytes(data)
    return draft

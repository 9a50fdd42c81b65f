"""Objects in the blob store. Remote ones go through flytekit, because bare fsspec lacks Flyte's S3 settings."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
from pathlib import Path
from typing import Any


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


def read(uri: str) -> bytes | None:
    """None if there is no such object."""
    try:
        return path.read_bytes() if (path := local_path(uri)) else bytes(filesystem(uri).cat_file(uri))
    except FileNotFoundError:
        return None


def write(uri: str, data: bytes, content_type: str = "") -> None:
    """Readers see the old object or the new one, never a part."""
    if path := local_path(uri):
        os.replace(_draft(path, data), path)
    else:
        option = {"s3": "ContentType", "gs": "content_type"}.get(uri.partition("://")[0])
        filesystem(uri).pipe_file(uri, data, **({option: content_type} if option and content_type else {}))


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


def probe(prefix: str) -> None:
    """Raises unless an object can be written under `prefix`. It is removed again, where the store allows that."""
    uri = join(prefix, f"_multigpu-probe-{secrets.token_hex(8)}")
    write(uri, b"probe")
    with contextlib.suppress(Exception):
        if path := local_path(uri):
            path.unlink()
        else:
            filesystem(uri).rm_file(uri)


def names(prefix: str) -> list[str]:
    """The names directly under `prefix`."""
    with contextlib.suppress(FileNotFoundError):
        if path := local_path(prefix):
            return sorted(name for name in os.listdir(path) if not name.startswith(".draft-"))
        store = filesystem(prefix)
        store.invalidate_cache()
        return sorted(name.rstrip("/").rpartition("/")[2] for name in store.ls(prefix, detail=False))
    return []


def upload(file: Path, uri: str) -> None:
    """Not atomic on every store: name the object only once this has returned."""
    if path := local_path(uri):
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, path)
    else:
        filesystem(uri).put_file(str(file), uri)


def download(uri: str, file: Path) -> None:
    if path := local_path(uri):
        shutil.copyfile(path, file)
    else:
        filesystem(uri).get_file(uri, str(file))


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


def remove(uri: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        if path := local_path(uri):
            path.unlink()
        else:
            filesystem(uri).rm_file(uri)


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

"""Objects in the blob store, be it a bucket or a folder.

Names are plain text, and nothing is cached. A fault of the store is raised as a class of `errors`, after about a second
of retries; `outage` has the long wait.
"""

from __future__ import annotations

import contextlib
import json
import secrets
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar, cast

from .connections import is_local, store_for
from .errors import Changed, Missing, Refused, Unavailable, Unsupported
from .folder import path_of
from .store import ABSENT, Store
from .transfer import Progress, Transfer

T = TypeVar("T")

# Over a second in all, since GCS takes one write a second to an object.
_PAUSES = (0.05, 0.25, 0.8)
_REQUESTS_AT_ONCE = 24


def local_path(uri: str) -> Path | None:
    return path_of(uri) if is_local(uri) else None


def join(prefix: str, *names: str) -> str:
    return "/".join([prefix.rstrip("/"), *names])


def read(uri: str) -> bytes | None:
    """None if there is no such object."""
    found = read_with_version(uri)
    return found[0] if found else None


def read_unless_refused(uri: str) -> bytes | None:
    """For an object that may be absent. Without the right to list, S3 refuses to say that it is."""
    with contextlib.suppress(Refused):
        return read(uri)
    return None


def read_many(uris: Iterable[str]) -> list[bytes | None]:
    return _for_each(read, list(uris))


def read_with_version(uri: str) -> tuple[bytes, str] | None:
    """None if there is no such object. The version is for `replace`, and may recur when the same bytes do."""
    try:
        return _ask(uri, lambda store: store.get(uri))
    except Missing:
        return None


def write(uri: str, data: bytes, content_type: str = "") -> None:
    """Readers see the old object or the new one, never a part."""
    _ask(uri, lambda store: store.put(uri, data, content_type))


def create(uri: str, data: bytes) -> bytes:
    """Writes the object unless it exists, and returns what it then holds: of many who try, the first wins.

    Where the store has no conditional write (see `writes_conditionally`), two who try at the same moment can both win.
    """
    if (existing := read_unless_refused(uri)) is not None:
        return existing
    try:
        _ask(uri, lambda store: store.put(uri, data, if_version=ABSENT))
        return data
    except Changed:
        pass
    except Unsupported:
        if read(uri) is None:
            write(uri, data)
    if (stored := read(uri)) is None:
        raise Unavailable("the object was removed while it was being created")
    return stored


def writes_conditionally(prefix: str) -> bool:
    """Whether `create`, `replace` and `remove` all do as they say.

    Finds out by trying, under `prefix`: some stores accept a condition and then ignore it.
    """
    uri = join(prefix, _probe_name())
    stale = _ask(uri, lambda store: store.put(uri, b"first"))

    def is_written(data: bytes, version: str) -> bool:
        try:
            return bool(_ask(uri, lambda store: store.put(uri, data, if_version=version)))
        except Changed:
            return False

    try:
        try:
            if is_written(b"second", ABSENT):
                return False
            is_written(b"third", stale)  # A try that was repeated finds its own write.
            return read(uri) == b"third" and not is_written(b"fourth", stale)
        finally:
            remove(uri)
    except (Refused, Unsupported):
        return False


def replace(uri: str, data: bytes, version: str) -> str:
    """Writes the object if it still has `version`, and returns the new one. Raises Changed or Unsupported.

    After Unavailable, only a read tells whether it was written. A retry here would take its own write for another's.
    """
    found = read_with_version(uri)  # For a store that ignores the condition.
    if found and found[1] == version:
        with contextlib.suppress(Missing), store_for(uri) as store:
            return store.put(uri, data, if_version=version)
    raise Changed("the object has changed since it was read")


def names(prefix: str) -> list[str]:
    """The objects and folders directly under `prefix`."""
    return sorted({name.rstrip("/") for name in _ask(prefix, lambda store: store.list(prefix, deep=False))} - {""})


def sizes(prefix: str) -> dict[str, int]:
    """The size of every object under `prefix`, by its path from there."""
    found = _ask(prefix, lambda store: store.list(prefix, deep=True))
    return {name: size for name, size in found.items() if name and not name.endswith("/")}


def upload(file: Path, uri: str, on_progress: Progress | None = None) -> None:
    """The object appears whole or not at all. A fault of `file` is an OSError.

    `on_progress` is called in this thread, with the bytes sent since its last call. What it raises ends the transfer.
    The store may yet turn down bytes that were sent, so they are no sign that an outage is over.
    """
    transfer = Transfer(Path(file), on_progress)
    transfer.open_to_read()
    with transfer, store_for(uri) as store:
        store.upload(transfer, uri)


def download(uri: str, file: Path, on_progress: Progress | None = None) -> None:
    """As `upload`. Raises Missing, and leaves no part of a file behind."""
    with Transfer(Path(file), on_progress) as transfer, store_for(uri) as store:
        store.download(uri, transfer)


def remove(uri: str) -> None:
    with contextlib.suppress(Missing):
        _ask(uri, lambda store: store.delete(uri))


def remove_all(prefix: str) -> None:
    _for_each(remove, [join(prefix, name) for name in sizes(prefix)])
    _ask(prefix, lambda store: store.delete_folder(prefix))


def probe(prefix: str) -> str:
    """Tries each right under `prefix`. Returns those that are lacking, with the store's reasons, as a JSON object.

    The rights are "read", "read-missing", "list", "overwrite" and "delete". Raises Refused if it cannot even write.
    """
    folder = join(prefix, _probe_name())
    write(uri := join(folder, "probe"), b"probe")
    trials: dict[str, Callable[[], object]] = {
        "read": lambda: read(uri),
        "read-missing": lambda: read(join(folder, "absent")),
        "list": lambda: names(folder),
        "overwrite": lambda: write(uri, b"again"),
        "delete": lambda: remove(uri),
    }
    lacking = {}
    for right, trial in trials.items():
        try:
            trial()
        except Refused as refusal:
            lacking[right] = str(refusal)
    _ask(folder, lambda store: store.delete_folder(folder))
    return json.dumps(lacking)


def _probe_name() -> str:
    return f"_multigpu-probe-{secrets.token_hex(8)}"


def _ask(uri: str, request: Callable[[Store], T]) -> T:
    deadline = time.monotonic() + 2 * sum(_PAUSES)
    with store_for(uri) as store:
        for pause in _PAUSES:
            try:
                return request(store)
            except Unavailable:
                if time.monotonic() + pause > deadline:
                    raise
            time.sleep(pause)
        return request(store)


def _for_each(function: Callable[[str], T], uris: list[str]) -> list[T]:
    """Stops at the first error. Plain threads, since an executor takes no work once Python has begun to exit."""
    results: list[T | None] = [None] * len(uris)
    errors: list[BaseException] = []
    waiting = iter(list(enumerate(uris)))

    def work() -> None:
        try:
            for index, uri in waiting:
                if errors:
                    return
                results[index] = function(uri)
        except BaseException as error:
            errors.append(error)

    threads = [threading.Thread(target=work, daemon=True) for _ in uris[1:_REQUESTS_AT_ONCE]]
    for thread in threads:
        thread.start()
    work()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]
    return cast(list[T], results)

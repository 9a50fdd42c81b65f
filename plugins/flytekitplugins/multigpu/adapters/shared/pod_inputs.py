"""Downloads of the task's inputs, made once for all the ranks of a pod."""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import functools
import hashlib
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ...protocol.rank_messages import RankAssignment
from ...sections import slow_section
from ...storage.errors import outage_behind, redact
from ...storage.outage import OUTAGE_TIMEOUT, Outage, ride_out
from . import input_copies

# Up to this size the pod keeps a download for its restarts. A larger one becomes the last rank's copy.
MAX_KEPT_BYTES = 256 * 1024 * 1024
_VERSION_FIELDS = ("ETag", "etag", "generation", "md5Hash", "mtime", "LastModified", "last_modified", "updated")


class PodInputs:
    """A download is shared only while the store holds the same version."""

    def __init__(self, directory: Path, ranks: int, round: int, rank: int) -> None:
        self._directory = directory
        self._ranks = ranks
        self._round = round
        self._rank = rank

    def fetch(
        self, uri: str, target: Path, download: Callable[[str], object], version: Callable[[], str | None]
    ) -> None:
        """If the rank that downloads dies, the kernel frees its lock and the next one begins again."""
        entry = self._directory / hashlib.sha256(os.fsencode(uri)).hexdigest()
        complete = entry / "complete"
        data, label = complete / "data", complete / "label"
        with _locked(entry):
            if (current := version()) is None:
                download(str(target))
                return None
            if not label.exists() or label.read_text() != current + input_copies.state_of(data):
                shutil.rmtree(complete, ignore_errors=True)
                complete.mkdir()
                download(str(data))
                label.write_text(current + input_copies.state_of(data))
            if not data.exists():  # An empty directory, which object stores do not have.
                return None
            target = target / str(uri).rpartition("/")[2] if data.is_file() and target.is_dir() else target
            takers = {*complete.glob(f"taken-{self._round}-*"), taker := complete / f"taken-{self._round}-{self._rank}"}
            for earlier in {*complete.glob("taken-*")} - takers:
                earlier.unlink()
            size = input_copies.size_of(data)
            to_come = self._ranks - len(takers)
            if (complete / "linked").exists() or not input_copies.has_room(complete, size * to_come):
                (complete / "linked").touch()
                input_copies.link(data, target, uri)
            elif to_come == 0 and size > MAX_KEPT_BYTES:
                input_copies.move(data, target)
                return shutil.rmtree(complete)
            else:
                input_copies.copy(data, target)
            return taker.touch()


@contextlib.contextmanager
def _locked(directory: Path) -> Iterator[None]:
    """Excludes threads too: `flock` belongs to the open file, and `lockf` to the process."""
    directory.mkdir(parents=True, exist_ok=True)
    with open(directory / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)  # Closing would not free it, if another thread has forked meanwhile.


def place_of(assignment: RankAssignment) -> tuple[Path, int, int, int]:
    """The arguments of this rank's PodInputs."""
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("HOROVOD_LOCAL_SIZE") or 1)
    return Path(assignment.pod_directory, "inputs"), ranks, assignment.round, assignment.rank


def files_in(value: Any, classes: tuple[type, ...]) -> Iterator[Any]:
    if isinstance(value, classes):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            if not isinstance(item, str | int | float):
                yield from files_in(item, classes)
    elif dataclasses.is_dataclass(value) or hasattr(type(value), "model_fields"):
        yield from files_in(getattr(value, "__dict__", {}), classes)


def version_of(uri: str, filesystem: Callable[[str], Any], *, is_directory: bool) -> str | None:
    """Differs whenever the stored bytes do. None where the store will not say, and nothing can be shared."""

    def ask() -> list[dict[str, Any]] | None:
        try:
            store = filesystem(uri)
            store.invalidate_cache()
            return list(store.find(uri, detail=True).values()) if is_directory else [store.info(uri)]
        except Exception as error:
            if outage := outage_behind(error):
                raise outage from None
            return None  # The download itself says what is wrong, or succeeds without credentials.

    waiting = functools.partial(slow_section, "the blob store", 2 * OUTAGE_TIMEOUT)
    if (objects := ride_out(ask, Outage(f"look at the input {redact(uri)}"), uri, waiting)) is None:
        return None
    versions = [
        (each["name"], each.get("size"), [str(each[name]) for name in _VERSION_FIELDS if each.get(name)])
        for each in objects
    ]
    return ascii(sorted(versions)) if all(marks for _, _, marks in versions) else None

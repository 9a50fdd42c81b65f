"""The task's inputs, downloaded once for all the ranks of a pod."""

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

from flytekit import FlyteContextManager
from flytekit.core.data_persistence import FileAccessProvider
from flytekit.types.directory import FlyteDirectory
from flytekit.types.file import FlyteFile

from ...protocol.rank_messages import RankAssignment
from ...sections import slow_section
from ...storage.errors import outage_behind, redact
from ...storage.outage import OUTAGE_TIMEOUT, Outage, ride_out
from . import input_copies, torch_inputs

# Up to this size the pod keeps a download for its restarts. A larger one becomes the last rank's copy.
MAX_KEPT_BYTES = 256 * 1024 * 1024
_VERSION_FIELDS = ("ETag", "etag", "generation", "md5Hash", "mtime", "LastModified", "last_modified", "updated")


def install(assignment: RankAssignment) -> SharedInputs:
    """Called before flytekit's entry point. The task's input values are to be given to the result's `register`."""
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("HOROVOD_LOCAL_SIZE") or 1)
    inputs = SharedInputs(Path(assignment.pod_directory, "inputs"), ranks, assignment.round, assignment.rank)
    if assignment.shares_pod:
        inputs.hook_downloads()
        input_copies.hook_last_check()
        torch_inputs.install(inputs.sharing)
    return inputs


class SharedInputs:
    """Only an input's own download is shared, and only while the store holds the same version."""

    def __init__(self, directory: Path, ranks: int, round: int, rank: int) -> None:
        self._directory = directory
        self._ranks = ranks
        self._round = round
        self._rank = rank
        # The address, and the path to which flytekit will download it. None stands for any path.
        self._downloads: set[tuple[str, str | None]] = set()

    def hook_downloads(self) -> None:
        get_data = FileAccessProvider.get_data

        def get_once(
            access: FileAccessProvider, remote_path: str, local_path: str, is_multipart: bool = False, **kwargs: Any
        ) -> None:
            def download(target: str) -> None:
                get_data(access, remote_path, target, is_multipart, **kwargs)

            if self.covers(remote_path, local_path):
                version = functools.partial(stored_version, str(remote_path), is_directory=is_multipart)
                self.fetch(remote_path, Path(local_path), download, version)
            else:
                download(local_path)

        FileAccessProvider.get_data = get_once

    def register(self, value: Any) -> None:
        if isinstance(value, FlyteFile | FlyteDirectory):
            if source := getattr(value, "remote_source", None):
                self._downloads.add((str(source), str(getattr(value, "_local_path", value.path))))
        elif isinstance(value, dict | list | tuple):
            for item in value.values() if isinstance(value, dict) else value:
                if not isinstance(item, str | int | float):
                    self.register(item)
        elif dataclasses.is_dataclass(value) or hasattr(type(value), "model_fields"):
            self.register(getattr(value, "__dict__", {}))

    @contextlib.contextmanager
    def sharing(self, uri: str) -> Iterator[None]:
        """For an input that flytekit downloads while it converts it."""
        self._downloads.add((uri, None))
        try:
            yield
        finally:
            self._downloads.discard((uri, None))

    def covers(self, uri: str, target: str) -> bool:
        return not self._downloads.isdisjoint({(str(uri), str(target)), (str(uri), None)})

    def fetch(self, uri: str, target: Path, download: Callable[[str], None], version: Callable[[], str | None]) -> None:
        """If the rank that downloads dies, the kernel frees its lock and the next one begins again."""
        entry = self._directory / hashlib.sha256(os.fsencode(uri)).hexdigest()
        complete = entry / "complete"
        data, label = complete / "data", complete / "label"
        with _locked(entry):
            if (current := version()) is None:
                return download(str(target))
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


def stored_version(uri: str, *, is_directory: bool) -> str | None:
    """Differs whenever the stored bytes do. None where the store will not say, and nothing can be shared."""

    def ask() -> list[dict[str, Any]] | None:
        try:
            store = FlyteContextManager.current_context().file_access.get_filesystem_for_path(uri)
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

"""One pod's checkpoints in one round: its snapshots, their upload, and its copy of the one to resume from."""

from __future__ import annotations

import contextlib
import errno
import shutil
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from ..failure import name_some
from ..storage import blobs
from . import files
from .format import Damaged, File, Listing, Name, union
from .series import KEPT, Series, log

T = TypeVar("T")

# Pods drift apart by as many saves as may be pending. Beyond that, somebody is not saving.
_INCOMPLETE_BEFORE_WARNING = 4
_PATIENCE_WITHOUT_OUTAGE = 3.0


class Unavailable(Exception):
    """The checkpoint cannot be read now. Another try may succeed."""


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def persistently(operation: Callable[[], T], patience: float) -> T:
    """Rides out an outage of the store. Raises Unavailable, since to start from nothing would lose the progress."""
    began, delay = time.monotonic(), 0.25
    while True:
        try:
            return operation()
        except Unavailable:
            raise
        except Exception as error:
            limit = min(patience, _PATIENCE_WITHOUT_OUTAGE) if _will_not_pass(error) else patience
            if time.monotonic() + delay > began + limit:
                raise Unavailable(f"Cannot transfer the checkpoint: {describe(error)}") from error
            log.warning(f"Cannot transfer the checkpoint, and will try again: {describe(error)}")
        time.sleep(delay)
        delay = min(2 * delay, 10)


def _will_not_pass(error: Exception) -> bool:
    return isinstance(error, PermissionError | FileNotFoundError) or getattr(error, "errno", None) == errno.ENOSPC


def fetch_pin(pin: Listing, directory: Path, local_copies: Sequence[Path] = ()) -> int:
    """Returns the bytes downloaded. Withdraws a damaged checkpoint, or every retry would choose it again."""

    def fetch(file: File) -> int:
        try:
            return files.fetch(file, directory, local_copies)
        except Damaged as error:
            with contextlib.suppress(Exception):
                for manifest in pin.manifests:
                    if file.uri.startswith(manifest.removesuffix(".json").replace("/manifests/", "/data/") + "/"):
                        blobs.remove(manifest)
            raise Unavailable(f"The checkpoint is damaged: {error}. A restart resumes from the one before.") from error

    return sum(files.in_parallel(fetch, pin.files))


@dataclass
class Snapshot:
    name: Name
    directory: Path
    fresh: dict[str, bool]
    """By each file's path."""
    lone_file: bool
    uploaded: dict[str, File] = field(default_factory=dict)


class Keeper:
    def __init__(self, series: Series, directory: Path, position: int = 0, pods: int = 1, began: float = 0.0) -> None:
        """`directory` outlives the round, and `began` is the time of day at which the round did."""
        self._series = series
        self._snapshots = directory / "snapshots"
        self._resumed = directory / "resumed"
        self._position = position
        self._pods = pods
        self._began = began
        self._latest: Path | None = None
        self.resumed_step: int | None = None
        self._uploaded: list[Name] = []
        self._warned: set[str] = set()

    def snapshot(self, name: Name, sources: Sequence[Path]) -> Snapshot:
        """`sources` are in the order of their ranks. Raises ValueError and OSError."""
        sources = list(dict.fromkeys(sources))
        for source in sources:
            if self._snapshots.resolve().is_relative_to(source.resolve()):
                raise ValueError(f"{source} holds the snapshots themselves. Save a directory of your own")
        found = [(path, file, self._is_fresh(file)) for source in sources for path, file in files.find(source)]
        chosen: dict[str, tuple[Path, bool]] = {}
        for path, file, fresh in sorted(found, key=lambda each: not each[2]):
            first, _ = chosen.setdefault(path, (file, fresh))
            if not first.samefile(file):
                self._warn_once(f"Ranks saved different files as {path}. The checkpoint has only the lowest rank's.")
        if not chosen and self._pods == 1:
            raise ValueError(f"There is no file to save in {name_some(map(str, sources))}. Write it first")
        lone_file = not any(source.is_dir() for source in sources)
        snapshot = Snapshot(name, self._snapshots / str(name), {p: each[1] for p, each in chosen.items()}, lone_file)
        try:
            files.in_parallel(lambda path: files.snapshot(chosen[path][0], snapshot.directory / path), chosen)
        except BaseException:
            self.discard(snapshot)
            raise
        return snapshot

    def discard(self, snapshot: Snapshot) -> None:
        shutil.rmtree(snapshot.directory, ignore_errors=True)

    def upload(self, snapshot: Snapshot) -> Listing | None:
        """The manifest, if this pod's part was the last. After an error, another call sends only what is missing."""
        name = snapshot.name
        folder = self._series.uri("data", str(name), f"pod-{self._position}")

        def send(path: str) -> None:
            snapshot.uploaded[path] = files.upload(snapshot.directory / path, path, folder, fresh=snapshot.fresh[path])

        files.in_parallel(send, [path for path in snapshot.fresh if path not in snapshot.uploaded])
        listed = tuple(snapshot.uploaded[path] for path in snapshot.fresh)
        part = Listing(listed, str(name), snapshot.lone_file, has_resumed=self._latest is not None)
        parts = self._series.add_part(name, self._position, self._pods, part)
        if parts is None:
            return None
        manifest, disputed = union(parts)
        if not manifest.files:
            log.warning(f"Step {name.step} has no checkpoint: no pod has a file at the path given to checkpoints.save.")
            return None
        if disputed:
            self._warn_once(
                f"Pods saved different contents as {name_some(disputed)}. The checkpoint has only the first pod's."
            )
        self._series.complete(name, manifest)
        log.info(f"The checkpoint of step {name.step} is complete: {_amount(manifest)}.")
        return manifest

    def tidy(self, snapshot: Snapshot, manifest: Listing | None) -> None:
        """After an upload. What fails here is made up for after the next."""
        self._uploaded.append(snapshot.name)
        try:
            if manifest:
                self._series.prune(keep_pin=not manifest.has_resumed)
            newest = snapshot.name if manifest else max(self._series.names(), default=Name(0, 0, -1))
        except Exception as error:
            log.warning(f"Could not delete old checkpoints, and will try again after the next: {describe(error)}")
            newest = Name(0, 0, -1)
        earlier = sorted(name for name in self._local_snapshots() if name <= snapshot.name)
        for name in earlier:
            if name < newest or name not in (newest, *earlier[-KEPT:]):
                shutil.rmtree(self._snapshots / str(name), ignore_errors=True)
        if sum(name > newest for name in self._uploaded) >= _INCOMPLETE_BEFORE_WARNING:
            self._warn_once(
                f"None of this pod's last {_INCOMPLETE_BEFORE_WARNING} checkpoints is complete, as other pods' parts "
                "are missing. Every rank must call checkpoints.save, with the same step."
            )

    def latest(self) -> Path | None:
        pin = self._series.pin()
        if self._latest or not pin.files:
            return self._latest
        directory = self._resumed / str(self._series.round) / pin.name
        copies = [self._snapshots / pin.name, *self._resumed.glob(f"*/{pin.name}")]
        downloaded = fetch_pin(pin, directory, [copy for copy in copies if copy != directory])
        for other in self._resumed.iterdir():
            if other != directory.parent:
                shutil.rmtree(other, ignore_errors=True)
        self.resumed_step = step = int(pin.name.rpartition("-")[2])
        source = f"{downloaded / 1e6:.1f} MB of it downloaded" if downloaded else "from this pod's disk"
        log.info(f"Resuming from the checkpoint of step {step}: {_amount(pin)}, {source}.")
        self._latest = directory / pin.files[0].path if pin.lone_file else directory
        return self._latest

    def _is_fresh(self, file: Path) -> bool:
        return file.stat().st_mtime >= self._began

    def _local_snapshots(self) -> list[Name]:
        return [name for path in self._snapshots.glob("*") if (name := Name.parse(path.name))]

    def _warn_once(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            log.warning(text)


def _amount(listing: Listing) -> str:
    count = len(listing.files)
    return f"{count} file{'s' * (count != 1)}, {sum(file.size for file in listing.files) / 1e6:.1f} MB"

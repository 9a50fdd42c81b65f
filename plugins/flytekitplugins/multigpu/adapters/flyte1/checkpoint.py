"""`current_context().checkpoint` in a rank: as Flyte's own, but a save counts only once it is whole."""

from __future__ import annotations

import contextlib
import io
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

from flytekit.bin import entrypoint
from flytekit.core.checkpointer import SyncCheckpoint

from ... import supervisor
from ...checkpoints.core import files
from ...checkpoints.core.attempts import Attempt
from ...checkpoints.core.format import File, Listing, Unusable
from ...checkpoints.core.messages import transfer_timeout
from ...checkpoints.core.series import FlyteSeries
from ...checkpoints.core.transfer import Transfer
from ...checkpoints.rank.session import carry_out
from ...protocol.messages import AskedForCheckpoint, Progressed, Resumed
from ...protocol.rank_messages import RankAssignment
from ...protocol.wire import Message
from ...sections import slow_section
from ...storage import blobs
from ...storage.errors import StoreError
from ...system.child import Channel
from .invocation import parse

T = TypeVar("T")

_RENEWAL_INTERVAL = 10.0


def install(assignment: RankAssignment, channel: Channel) -> None:
    """Makes the entry point give the task a RankCheckpoint."""
    prefixes = parse(assignment.command).checkpoints
    if prefixes is None or supervisor.is_guard():  # The guard restarts nothing in place, and changes only the limits.
        return
    if not hasattr(entrypoint, "SyncCheckpoint"):
        print("With this flytekit, `current_context().checkpoint` does not follow restarts in place.", file=sys.stderr)
    entrypoint.SyncCheckpoint = lambda *args, **kwargs: RankCheckpoint(Attempt(*prefixes), assignment, channel.send)


class RankCheckpoint(SyncCheckpoint):
    def __init__(
        self,
        attempt: Attempt,
        assignment: RankAssignment,
        tell_agent: Callable[[Message], None] = lambda message: None,
    ) -> None:
        super().__init__(checkpoint_dest=attempt.prefix, checkpoint_src=attempt.previous)
        self._series = FlyteSeries(attempt, assignment.round, assignment.pod, Path(assignment.directory))
        self._assignment = assignment
        self._tell_agent = tell_agent
        self._has_asked = False
        self._saves = 0
        self._resumed_from: set[tuple[str, str]] | None = None
        self._restored: Path | None = None

    def __reduce__(self) -> tuple[object, ...]:
        """Flyte's own can be handed to another process. The copy has no line to the agent."""
        return RankCheckpoint, (self._series.attempt, self._assignment)

    def prev_exists(self) -> bool:
        if not self._has_asked:
            self._has_asked = True
            self._tell_agent(AskedForCheckpoint())
        return self._transfer("look for", lambda each: bool(self._series.usable_pin(each) or self._stock_files()))

    def restore(self, path: Path | str | None = None) -> Path | None:
        if self._restored or not self.prev_exists():
            return self._restored
        directory = Path(path or tempfile.mkdtemp(dir=self._assignment.directory))
        if not directory.is_dir():
            raise ValueError(f"A checkpoint is restored into a directory, and {directory} is not one")
        self._transfer("fetch", lambda transfer: self._fetch(directory, transfer))
        self._restored = directory
        self._tell_agent(Resumed())
        return directory

    def save(self, cp: Path | str | io.BufferedReader) -> None:
        if isinstance(cp, Path | str):
            if not Path(cp).exists():
                raise FileNotFoundError(f"There is no checkpoint to save at {cp}")
            self._store(Path(cp))
        elif isinstance(cp, io.IOBase):
            with tempfile.TemporaryDirectory(dir=self._assignment.directory) as directory:
                with Path(directory, self.TMP_DST_PATH).open("wb") as file:
                    shutil.copyfileobj(cp, file)
                self._store(Path(directory))
        else:
            raise ValueError(f"A checkpoint is saved from a path or a binary reader, not from {type(cp).__name__}")

    def _fetch(self, directory: Path, transfer: Transfer) -> None:
        if pin := self._series.usable_pin(transfer):
            self._series.fetch(pin.files, directory, transfer)
            files.make_folders(pin.folders, directory)
            return
        for name in self._stock_files():
            if not {"", ".."} & set(name.split("/")):
                uri = blobs.join(self._series.attempt.previous or "", name)
                (directory / name).parent.mkdir(parents=True, exist_ok=True)
                blobs.download(uri, directory / name, transfer.progress_of(uri))

    def _store(self, source: Path) -> None:
        found, folders = files.find(source)
        if not (found or folders):
            return
        name = self._transfer("name", lambda _: self._series.next_name(after=self._saves))
        self._saves = name.era
        stored: dict[str, File] = {}
        is_whole = self._series.would_replace_all({*found, *(folder.path for folder in folders)})

        def upload(transfer: Transfer) -> None:
            def send(numbered: tuple[int, str]) -> None:
                number, path = numbered
                file, uri = found[path], self._series.uri("data", str(name), files.object_name(number, path))
                with files.unchanged(file):
                    digest = files.sha256_of(file, transfer.progress_of(uri))
                    blobs.upload(file, uri, transfer.progress_of(uri))
                stored[path] = File(path, uri, file.stat().st_size, digest, mode=files.mode_of(file))

            files.in_parallel(send, [(number, path) for number, path in enumerate(found) if path not in stored])
            self._series.complete(name, Listing(tuple(map(stored.__getitem__, found)), str(name), folders=(*folders,)))
            if self._is_new(stored.values(), transfer):
                self._tell_agent(Progressed(is_whole=is_whole))
            with contextlib.suppress(StoreError, Unusable):  # The next save tries again.
                self._series.prune(keep_pin=True)

        self._transfer("upload", upload)

    def _is_new(self, saved: Iterable[File], transfer: Transfer) -> bool:
        """Code that saves what it has just restored, and then crashes, makes no progress."""
        if self._resumed_from is None:
            try:
                self._resumed_from = {(file.path, file.sha256) for file in self._series.pin(transfer).files}
            except (StoreError, Unusable):
                return True
        return not self._resumed_from or any((file.path, file.sha256) not in self._resumed_from for file in saved)

    def _stock_files(self) -> list[str]:
        """What the attempt before saved without an agent."""
        previous = self._series.attempt.previous
        return list(blobs.sizes(previous)) if previous else []

    def _transfer(self, verb: str, operation: Callable[[Transfer], T]) -> T:
        section = _RenewedSection(transfer_timeout(self._assignment.timeouts))
        transfer = Transfer(f"{verb} Flyte's checkpoint", self._series.uri(), on_activity=section.renew)
        with contextlib.closing(section):
            return carry_out(transfer, lambda: operation(transfer))


class _RenewedSection:
    """A slow section whose limit begins anew while bytes move."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._lock = threading.Lock()
        self._open = contextlib.ExitStack()
        self._due = 0.0
        self.renew()

    def renew(self) -> None:
        with self._lock:
            if time.monotonic() >= self._due:
                self._due = time.monotonic() + _RENEWAL_INTERVAL
                with self._open.pop_all():
                    self._open.enter_context(slow_section("Flyte's checkpoint", timeout=self._timeout))

    def close(self) -> None:
        with self._lock:
            self._due = float("inf")
            self._open.close()

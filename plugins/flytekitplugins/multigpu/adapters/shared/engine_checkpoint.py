"""What the SDK's own checkpoint API stores from a rank. A save counts only once it is whole."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TypeVar

from ...checkpoints.core import files
from ...checkpoints.core.attempts import Attempt
from ...checkpoints.core.format import File, Folder, Listing, Unusable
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

T = TypeVar("T")

_RENEWAL_INTERVAL = 10.0


class EngineCheckpoint:
    def __init__(
        self,
        attempt: Attempt,
        assignment: RankAssignment,
        tell_agent: Callable[[Message], None],
        stored_without_agent: Callable[[str], dict[str, str]],
    ) -> None:
        """`stored_without_agent` gives the addresses, by name, of what a plain task saved at a checkpoint path."""
        self._series = FlyteSeries(attempt, assignment.round, assignment.pod, Path(assignment.directory))
        self._assignment = assignment
        self._tell_agent = tell_agent
        self._stored_without_agent = stored_without_agent
        self._has_asked = False
        self._saves = 0
        self._resumed_from: set[tuple[str, str]] | None = None

    def exists(self) -> bool:
        if not self._has_asked:
            self._has_asked = True
            self._tell_agent(AskedForCheckpoint())
        return self._transfer("look for", lambda each: bool(self._series.usable_pin(each) or self._stock_files()))

    def fetch(self, directory: Path) -> None:
        self._transfer("fetch", lambda transfer: self._fetch(directory, transfer))
        self._tell_agent(Resumed())

    def _fetch(self, directory: Path, transfer: Transfer) -> None:
        if pin := self._series.usable_pin(transfer):
            self._series.fetch(pin.files, directory, transfer)
            files.make_folders(pin.folders, directory)
            return
        for name, uri in self._stock_files().items():
            if not {"", ".."} & set(name.split("/")):
                (directory / name).parent.mkdir(parents=True, exist_ok=True)
                blobs.download(uri, directory / name, transfer.progress_of(uri))

    def store(self, found: dict[str, Path], folders: Sequence[Folder] = ()) -> None:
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

    def _stock_files(self) -> dict[str, str]:
        previous = self._series.attempt.previous
        return self._stored_without_agent(previous) if previous else {}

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

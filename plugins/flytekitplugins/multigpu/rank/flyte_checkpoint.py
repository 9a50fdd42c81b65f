"""`current_context().checkpoint` in a rank: as Flyte's own, but a save counts only once it is whole."""

from __future__ import annotations

import contextlib
import io
import shutil
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, TypeVar

from flytekit.core.checkpointer import SyncCheckpoint

from ..checkpoints import files
from ..checkpoints.attempts import Attempt
from ..checkpoints.format import Listing
from ..checkpoints.keeper import Unavailable, fetch_pin, persistently
from ..checkpoints.messages import outage_patience
from ..checkpoints.series import FlyteSeries
from ..checkpoints.session import recoverable
from ..storage import blobs
from .messages import RankAssignment

T = TypeVar("T")


class RankCheckpoint(SyncCheckpoint):
    def __init__(
        self,
        attempt: Attempt,
        assignment: RankAssignment,
        transferring: Callable[[str], AbstractContextManager[Any]],
        on_saved: Callable[[], None],
        on_restored: Callable[[], None] = lambda: None,
    ) -> None:
        super().__init__(checkpoint_dest=attempt.prefix, checkpoint_src=attempt.previous)
        self._series = FlyteSeries(attempt, assignment.round)
        self._assignment = assignment
        self._transferring = transferring
        self._on_saved = on_saved
        self._on_restored = on_restored
        self._saves = 0
        self._restored: Path | None = None

    def prev_exists(self) -> bool:
        return bool(self._transfer(self._series.pin).files) or self._transfer(self._has_stock_files)

    def restore(self, path: Path | str | None = None) -> Path | None:
        if self._restored or not self.prev_exists():
            return self._restored
        directory = Path(path or tempfile.mkdtemp(dir=self._assignment.directory))
        if not directory.is_dir():
            raise ValueError(f"A checkpoint is restored into a directory, and {directory} is not one")
        if self._series.pin().files:
            self._transfer(lambda: fetch_pin(self._series.pin(), directory))
        else:
            with self._transferring("Flyte's checkpoint"):
                super().restore(directory)
        self._restored = directory
        self._on_restored()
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

    def _store(self, source: Path) -> None:
        def upload() -> None:
            name = self._series.next_name(self._assignment.rank, after=self._saves)
            self._saves = name.era
            folder = self._series.uri("data", str(name))
            stored = files.in_parallel(lambda each: files.upload(each[1], each[0], folder), found)
            self._series.complete(name, Listing(tuple(stored), str(name)))
            self._on_saved()
            with contextlib.suppress(Exception):  # The next save tries again.
                self._series.prune(keep_pin=True)

        if found := list(files.find(source)):
            self._transfer(upload)

    def _has_stock_files(self) -> bool:
        """Whether the attempt before saved without an agent."""
        previous = self._series.attempt.previous
        return bool(previous and blobs.sizes(previous))

    def _transfer(self, operation: Callable[[], T]) -> T:
        try:
            with self._transferring("Flyte's checkpoint"):
                return persistently(operation, outage_patience(self._assignment.limits))
        except Unavailable as error:
            raise recoverable(str(error)) from error

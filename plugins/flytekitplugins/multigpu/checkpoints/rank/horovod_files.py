"""The commits of elastic Horovod on a pod's disk."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, NamedTuple

_CALLS_KEPT = 4

Writer = Callable[[BinaryIO], object]
Then = Callable[[], object] | None


class Commit(NamedTuple):
    call: int
    """Which call of a function under `@hvd.elastic.run` made it."""
    round: int
    serial: int


class CommitFiles:
    """One rank of the pod writes. A commit that still waits for the disk gives way to a newer one."""

    def __init__(self, directory: Path, on_written: Callable[[], None], on_error: Callable[[Exception], None]) -> None:
        self.directory = directory
        self._on_written, self._on_error = on_written, on_error
        self._changed = threading.Condition()
        self._waiting: dict[int, tuple[Commit, Writer, Then]] = {}
        self._is_writing = False

    def path(self, commit: Commit) -> Path:
        return self.directory / ("-".join(map(str, commit)) + ".pt")

    def newest(self, call: int) -> Commit | None:
        return max((commit for commit in self._stored() if commit.call == call), default=None)

    def write(self, commit: Commit, writer: Writer, timeout: float | None, then: Then = None) -> None:
        """Goes on in the background after `timeout`. `then` is called while the file is sure to be there."""
        with self._changed:
            self._waiting[commit.call] = commit, writer, then
            if self._is_writing:
                timeout = None if timeout is None else 0
            else:
                self._is_writing = True
                # No daemon: a thread that is inside torch while the interpreter shuts down aborts the process.
                threading.Thread(target=self._write_waiting, name="multigpu-commits", daemon=False).start()
            self._changed.wait_for(lambda: not self._is_writing, timeout)

    def wait(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._is_writing)

    def store(self, commit: Commit, writer: Writer) -> None:
        self.directory.mkdir(parents=True, exist_ok=True)
        draft = self.directory / "draft"
        try:
            with draft.open("wb") as file:
                writer(file)
            # To a new name: ext4 flushes a file that replaces another.
            draft.rename(self.path(commit))
        finally:
            draft.unlink(missing_ok=True)
        stored = self._stored()
        kept = [
            each.call for each in sorted(stored, key=lambda each: (each.round, each.serial)) if each.call != commit.call
        ]
        kept = kept[1 - _CALLS_KEPT :]
        for each in stored:
            if each != commit and each.call not in kept:
                self.path(each).unlink()

    def _stored(self) -> list[Commit]:
        return [Commit(*map(int, path.stem.split("-"))) for path in self.directory.glob("*.pt")]

    def _write_waiting(self) -> None:
        while True:
            with self._changed:
                if not self._waiting:
                    self._is_writing = False
                    self._changed.notify_all()
                    return
                commit, writer, then = self._waiting.pop(next(iter(self._waiting)))
            try:
                self.store(commit, writer)
                if then:
                    then()
                self._on_written()
            except Exception as error:
                with contextlib.suppress(OSError):
                    self._on_error(error)

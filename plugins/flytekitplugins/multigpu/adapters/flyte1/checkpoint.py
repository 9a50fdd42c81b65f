"""`current_context().checkpoint` in a rank: as Flyte's own, but a save counts only once it is whole."""

from __future__ import annotations

import io
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from flytekit.bin import entrypoint
from flytekit.core.checkpointer import SyncCheckpoint

from ... import supervisor
from ...checkpoints.core import files
from ...checkpoints.core.attempts import Attempt
from ...protocol.rank_messages import RankAssignment
from ...protocol.wire import Message
from ...storage import blobs
from ...system.child import Channel
from ..shared.engine_checkpoint import EngineCheckpoint
from .invocation import parse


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
        self._stored = EngineCheckpoint(attempt, assignment, tell_agent, _stored_without_agent)
        self._attempt = attempt
        self._assignment = assignment
        self._restored: Path | None = None

    def __reduce__(self) -> tuple[object, ...]:
        """Flyte's own can be handed to another process. The copy has no line to the agent."""
        return RankCheckpoint, (self._attempt, self._assignment)

    def prev_exists(self) -> bool:
        return self._stored.exists()

    def restore(self, path: Path | str | None = None) -> Path | None:
        if self._restored or not self.prev_exists():
            return self._restored
        directory = Path(path or tempfile.mkdtemp(dir=self._assignment.directory))
        if not directory.is_dir():
            raise ValueError(f"A checkpoint is restored into a directory, and {directory} is not one")
        self._stored.fetch(directory)
        self._restored = directory
        return directory

    def save(self, cp: Path | str | io.BufferedReader) -> None:
        if isinstance(cp, Path | str):
            if not Path(cp).exists():
                raise FileNotFoundError(f"There is no checkpoint to save at {cp}")
            self._stored.store(*files.find(Path(cp)))
        elif isinstance(cp, io.IOBase):
            with tempfile.TemporaryDirectory(dir=self._assignment.directory) as directory:
                with Path(directory, self.TMP_DST_PATH).open("wb") as file:
                    shutil.copyfileobj(cp, file)
                self._stored.store(*files.find(Path(directory)))
        else:
            raise ValueError(f"A checkpoint is saved from a path or a binary reader, not from {type(cp).__name__}")


def _stored_without_agent(prefix: str) -> dict[str, str]:
    return {name: blobs.join(prefix, name) for name in blobs.sizes(prefix)}

"""`flyte.ctx().checkpoint` in a rank: as the SDK's own, but it follows restarts in place."""

from __future__ import annotations

import asyncio
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path

import flyte

from ...checkpoints.core.attempts import Attempt
from ...protocol.rank_messages import RankAssignment
from ...protocol.wire import Message
from ...storage import blobs
from ...system import round_folders
from ...system.child import Channel
from ..shared.engine_checkpoint import EngineCheckpoint
from .invocation import parse

# It is one object, so a save replaces the one before it.
_NAME = "checkpoint"


def of_rank(assignment: RankAssignment, channel: Channel) -> RankCheckpoint | None:
    prefixes = parse(assignment.command).checkpoints
    return RankCheckpoint(Attempt(*prefixes), assignment, channel.send) if prefixes else None


class RankCheckpoint(flyte.Checkpoint):
    """The SDK packs and unpacks a local file, which is then stored as a rank's other checkpoints are."""

    def __init__(self, attempt: Attempt, assignment: RankAssignment, tell_agent: Callable[[Message], None]) -> None:
        self._fetched = Path(assignment.directory, "flyte-checkpoint", _NAME)
        super().__init__(attempt.prefix, str(self._fetched))
        round_folders.register(Path(assignment.pod_directory), self.path)  # A rank that is killed would leave it full.
        self._stored = EngineCheckpoint(attempt, assignment, tell_agent, _stored_without_agent)
        self._attempt = attempt
        self._directory = assignment.directory
        self._one_at_a_time = threading.RLock()
        self._is_loaded = False

    @property
    def remote_source(self) -> str | None:
        return (self._attempt.previous or self._attempt.prefix) if self.prev_exists() else None

    def prev_exists(self) -> bool:
        return self._is_loaded or self._stored.exists()

    def load_sync(self) -> Path | None:
        with self._one_at_a_time:
            if not self._is_loaded and self.prev_exists():
                self._fetched.parent.mkdir(exist_ok=True)
                self._stored.fetch(self._fetched.parent)
                self._is_loaded = True
            is_there = self._fetched.exists() and self._fetched.stat().st_size > 0
            found = super().load_sync()
            if is_there and found is None:  # The SDK takes a full disk for a missing checkpoint.
                raise OSError(f"The checkpoint was fetched, but cannot be unpacked into {self.path}. Is the disk full?")
            self._fetched.unlink(missing_ok=True)
            return found

    def save_sync(self, data: Path | str | bytes) -> None:
        with self._one_at_a_time, tempfile.TemporaryDirectory(dir=self._directory) as directory:
            if isinstance(data, bytes) or not (file := Path(data)).is_file():
                flyte.Checkpoint(str(file := Path(directory, _NAME))).save_sync(data)
            self._stored.store({_NAME: file})

    async def load(self) -> Path | None:
        return await asyncio.to_thread(self.load_sync)

    async def save(self, data: Path | str | bytes) -> None:
        await asyncio.to_thread(self.save_sync, data)


def _stored_without_agent(path: str) -> dict[str, str]:
    folder, _, name = path.rpartition("/")
    return {_NAME: path} if name in blobs.names(folder) else {}

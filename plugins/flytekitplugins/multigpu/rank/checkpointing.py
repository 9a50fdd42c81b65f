"""Connects a rank to its pod's checkpoints."""

from __future__ import annotations

import contextlib
import itertools
import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from .. import wire
from ..checkpoints import session, sigterm
from ..checkpoints.messages import (
    ATTEMPT_VARIABLE,
    CheckpointAnswer,
    CheckpointPlace,
    LatestWanted,
    SaveWanted,
    transfer_limit,
)
from ..child import Channel
from ..gang.messages import Progressed, Resumed
from ..sections import slow_section
from .flyte_checkpoint import RankCheckpoint
from .flytekit_hooks import replace_checkpoint
from .messages import RankAssignment


def install(assignment: RankAssignment, channel: Channel) -> None:
    """Called before flytekit's entry point."""
    place = os.environ.pop(ATTEMPT_VARIABLE, None)
    if place is None:
        session.serve_this_process(session.Nowhere())
        return
    attempt = wire.decode_as(CheckpointPlace, place.encode()).attempt
    agent = _AgentSession(assignment, channel)
    session.serve_this_process(agent)
    replace_checkpoint(
        lambda: RankCheckpoint(attempt, assignment, agent.transferring, agent.report_progress, agent.report_resume)
    )


class _AgentSession:
    def __init__(self, assignment: RankAssignment, channel: Channel) -> None:
        self._assignment = assignment
        self._channel = channel
        self._ids = itertools.count()
        self._turn = threading.RLock()
        self._busy = False

    def save(self, path: Path, step: int) -> None:
        with self._call() as id:
            self._channel.send(SaveWanted(id, str(path), step))
            self._answer(id)  # In no section: a rank that never comes is a real hang.
            with self.transferring("checkpoints.save"):
                self._answer(id)

    def latest(self) -> Path | None:
        with self._call() as id, self.transferring("checkpoints.latest"):
            self._channel.send(LatestWanted(id))
            path = self._answer(id)
        return Path(path) if path else None

    def transferring(self, name: str) -> AbstractContextManager[Any]:
        return slow_section(name, timeout=transfer_limit(self._assignment.limits))

    def report_progress(self) -> None:
        self._channel.send(Progressed())

    def report_resume(self) -> None:
        self._channel.send(Resumed())

    @contextlib.contextmanager
    def _call(self) -> Iterator[int]:
        with sigterm.handler_held_back(), self._turn:
            if self._busy:
                raise RuntimeError("A signal handler used checkpoints during another call. Let it only set a flag")
            self._busy = True
            try:
                yield next(self._ids)
            finally:
                self._busy = False

    def _answer(self, id: int) -> str:
        while (answer := self._channel.receive(CheckpointAnswer)).id != id:
            pass  # To a call that an exception cut short.
        if answer.outcome == "misuse":
            raise ValueError(answer.text)
        if answer.outcome == "disk":
            raise OSError(f"Cannot take the snapshot ({answer.text}). FLYTE_MULTIGPU_SCRATCH_DIR chooses its disk")
        if answer.outcome == "unavailable":
            raise session.recoverable(answer.text)
        return answer.text

"""Connects a rank to its pod's checkpoints."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import os
import threading
import traceback
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ...hangs.core.rank_messages import WatchNotice
from ...hangs.rank import collectives
from ...protocol.messages import Resumed
from ...protocol.rank_messages import RankAssignment
from ...protocol.wire import Message
from ...protocol.workload import workload
from ...sections import slow_section
from ...system.child import Channel
from ..core import volumes
from ..core.messages import (
    SCRATCH_VARIABLE,
    CheckpointAnswer,
    LatestWanted,
    Outcome,
    SaveWanted,
    transfer_timeout,
)
from ..core.training_messages import TrainingRequest
from . import session, sigterm


def install(assignment: RankAssignment, channel: Channel) -> None:
    session.serve_this_process(_AgentSession(assignment, channel) if assignment.has_checkpoints else session.Nowhere())


class _AgentSession(session.Session):
    def __init__(self, assignment: RankAssignment, channel: Channel) -> None:
        self._assignment = assignment
        self.round = assignment.round
        self._channel = channel
        self._ids = itertools.count()
        self._turn = threading.RLock()
        self._busy = False
        self._scratch = Path(os.environ[SCRATCH_VARIABLE])

    def save(self, path: Path, step: int) -> None:
        scratch = self._scratch
        is_private = path.is_relative_to(scratch) or self._assignment.world_size == 1
        # Another thread's call has no fixed place among the collectives.
        counts = collectives.begun() if threading.current_thread() is threading.main_thread() else {}
        stack = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None)]
        with self._call() as id:
            self._channel.send(
                SaveWanted(
                    id,
                    str(path.relative_to(scratch) if path.is_relative_to(scratch) else path),
                    step,
                    counts,
                    volume="" if is_private else volumes.identify(path),
                    has_files=any(path.iterdir()) if path.is_dir() else path.exists(),
                    site=hashlib.sha256(ascii(stack).encode()).hexdigest()[:16],
                )
            )
            # In no section at first: a rank that saves and never comes is a real hang.
            self._result("checkpoints.save", self._answer(id))

    def latest(self) -> Path | None:
        answer = self._ask_for_latest(only_step=False)
        if not answer.text:
            return None
        self._channel.send(Resumed(answer.step))
        return Path(answer.text)

    def latest_step(self) -> int | None:
        return self._ask_for_latest(only_step=True).step

    def ask(self, request: TrainingRequest) -> str:
        with self._call() as id:
            self._channel.send(replace(request, id=id))
            return self._result("the training's checkpoints", CheckpointAnswer(id, Outcome.WORKING)).text

    def tell(self, message: Message) -> None:
        self._channel.send(message)

    def say(self, text: str, *, warning: bool = False) -> None:
        self._channel.send(WatchNotice(text, warning))

    def _ask_for_latest(self, *, only_step: bool) -> CheckpointAnswer:
        with self._call() as id:
            self._channel.send(LatestWanted(id, self._assignment.rank, only_step))
            return self._result("checkpoints.latest", CheckpointAnswer(id, Outcome.WORKING))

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

    def _answer(self, id: int) -> CheckpointAnswer:
        while (answer := self._channel.receive(CheckpointAnswer)).id != id:
            pass  # To a call that an exception cut short.
        return answer

    def _result(self, name: str, answer: CheckpointAnswer) -> CheckpointAnswer:
        """Each sign that the work moves begins the section, and so its limit, anew."""
        while answer.outcome == Outcome.WORKING:
            with slow_section(name, timeout=transfer_timeout(self._assignment.timeouts)):
                answer = self._answer(answer.id)
        if answer.outcome == Outcome.MISUSE:
            raise ValueError(answer.text)
        if answer.outcome == Outcome.DISK_ERROR:
            raise session.disk_error(answer.text)
        if answer.outcome == Outcome.UNAVAILABLE:
            raise workload().recoverable_error(answer.text)
        return answer

"""Checkpoints and the scratch directory, as a pod's agent sees to them."""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import hashlib
import os
import shutil
import time
from pathlib import Path

from ...agent.context import Pod
from ...agent.ranks import Rank
from ...agent.service import Service
from ...protocol import wire
from ...protocol.failure import Failed, setup_error
from ...protocol.messages import AskedForCheckpoint, Progressed, Ready, Relay, Resumed, Start, Stop, StopReason
from ...settings.job import VERDICT_TIME
from ...settings.values import variable
from ...storage.errors import StoreError
from ..core.attempts import Attempt, grace_note, grace_uri, link_uri
from ..core.messages import SCRATCH_VARIABLE, KeepCheckpoints, LatestWanted
from .round import CheckpointRound
from .worker_link import Standby

_PLACE_VARIABLE = "FLYTE_MULTIGPU_SCRATCH_DIR"
_NOTE_TIMEOUT = 1.0
# A round's start has the pod's CPUs to itself for this long.
_SETTLED = 10.0
# File times come from a clock that runs up to a tick behind.
_CLOCK_TICK = 0.02


class Checkpointing(Service):
    """Starts no process and writes nothing until a rank asks, apart from a note in a retry or on SIGTERM."""

    def __init__(self, pod: Pod) -> None:
        super().__init__(pod)
        self._attempt = Attempt(*pod.invocation.checkpoints) if pod.invocation.checkpoints else None
        self._directory = pod.directory
        self._round: CheckpointRound | None = None
        self._is_running = self._is_last = False
        self._standby, self._began = Standby(pod), 0.0
        self._largest_world = 0
        self._early: list[Relay] = []
        self._grace_noted: asyncio.Task[None] | None = None
        if self._attempt and self._attempt.previous and pod.identity.index == 0:
            # At once, since the attempt may end before any rank runs. A rank that uses checkpoints makes sure of it.
            pod.background(self._note(link_uri(self._attempt.prefix), self._attempt.previous))

    async def pod_prepared(self, ready: Ready) -> None:
        parent = variable(os.environ, _PLACE_VARIABLE)
        if not parent or not self.pod.identity.hosts_ranks:
            return
        # Other pods may share the volume. A container that starts again finds what it left, and clears it.
        owner = f"{self.pod.invocation.output_prefix} {self.pod.identity.index}"
        self._directory = Path(parent, f"flyte-multigpu-{hashlib.sha256(owner.encode()).hexdigest()[:16]}").absolute()
        await asyncio.to_thread(shutil.rmtree, self._directory, ignore_errors=True)
        try:
            self._directory.mkdir(mode=0o700, parents=True)
        except OSError as error:
            summary = f"pod {self.pod.identity.name} cannot make its scratch directory: {error}"
            remedy = f"point {_PLACE_VARIABLE} at a directory that the pod can write to, or unset it."
            raise Failed(setup_error(summary, remedy, recoverable=True)) from error
        atexit.register(shutil.rmtree, self._directory, ignore_errors=True)

    def rank_environment(self, start: Start) -> dict[str, str]:
        return {SCRATCH_VARIABLE: str(self._directory / "scratch")}

    def round_started(self, start: Start, ranks: list[Rank]) -> None:
        if self._attempt is None:
            return
        if self._round:
            self.pod.background(self._round.close())
        self._largest_world = max(self._largest_world, start.world_size)
        order = KeepCheckpoints(
            self._attempt,
            start.round,
            str(self._directory / "checkpoints"),
            self.pod.identity.name,
            start.position,
            start.pods,
            tuple(start.assignment.ranks),
            start.world_size,
            self._largest_world,
            began=time.time() - _CLOCK_TICK,
        )
        self._round = CheckpointRound(self.pod, order, start, ranks, self._directory / "scratch", self._standby)
        self._is_running, self._began = True, time.monotonic()
        early, self._early = self._early, []
        for relay in early:
            self.from_coordinator(relay)

    def from_rank(self, rank: Rank, message: wire.Message) -> None:
        if isinstance(message, LatestWanted):
            self.pod.send(AskedForCheckpoint())
        if isinstance(message, AskedForCheckpoint | Progressed | Resumed):
            self.pod.send(message)
        elif self._round:
            self._round.from_rank(rank, message)

    def from_coordinator(self, message: wire.Message) -> None:
        if isinstance(message, Stop):
            self._is_last = message.is_last
        if isinstance(message, Relay):
            if self._round is None or message.round > self._round.number:
                self._early.append(message)  # The order to start came just ahead of it, and has yet to take effect.
            elif message.round == self._round.number:
                self._round.relayed(message)
        elif (
            isinstance(message, Stop) and message.stop_reason is StopReason.PREEMPTED and self._attempt and self._round
        ):
            self._round.hurry()
            if not self._is_running:
                return
            note = grace_note(self.pod.settings.timeouts.shutdown + VERDICT_TIME)
            uri = grace_uri(self._attempt.prefix, self.pod.identity.index)
            self._grace_noted = self.pod.background(self._note(uri, note))

    def beat(self) -> None:
        if self._round:
            self._round.beat()
            may_restart = self._is_running and self.pod.settings.max_restarts
            if self._attempt and may_restart and self._round.is_in_use and time.monotonic() > self._began + _SETTLED:
                self._standby.prepare(self._attempt.prefix)

    async def round_ended(self, deadline: float) -> None:
        if self._round:
            await self._round.finish(may_be_last=self._is_last)
        self._is_running = False
        noted, self._grace_noted = self._grace_noted, None
        if noted and self._attempt:
            await asyncio.wait([noted], timeout=_NOTE_TIMEOUT)
            cleared = self.pod.background(self._note(grace_uri(self._attempt.prefix, self.pod.identity.index), ""))
            await asyncio.wait([cleared, self.pod.background(self._amend_error())], timeout=_NOTE_TIMEOUT)

    async def _amend_error(self) -> None:
        """An error that was stored at SIGTERM does not yet say how to go on from the save that followed."""
        with contextlib.suppress(StoreError):
            if (verdict := await self.pod.attempt_store.verdict()) and verdict.failure:
                await self.pod.attempt_store.settle(verdict)

    async def _note(self, uri: str, text: str) -> None:
        with contextlib.suppress(StoreError):
            await self.pod.storage.call("write", uri, text)

"""Watches this pod's ranks for the coordinator."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from dataclasses import replace
from importlib import metadata

from ...agent.context import Pod
from ...agent.ranks import Rank
from ...agent.service import Service
from ...protocol.messages import RankFinished, RoundFailed, Start, Stop
from ...protocol.wire import Message
from ...system import memory
from ...system.logs import log
from ..core.rank_messages import (
    ANSWERS,
    BEAT_VARIABLE,
    BUFFER_VARIABLES,
    DUMPS,
    OUT_OF_THE_WAY,
    GroupJoined,
    RankStatus,
    ReporterStarted,
    WatchNotice,
)
from ..core.reports import Overview, RankState, RankStatesReply, RankStatesRequest, StallHeartbeat, settle_time
from . import kernel, stacks
from .gpus import GpuActivity
from .rank_processes import RankProcesses
from .stack_server import StackServer
from .tracker import RankTracker
from .work import CALLS, GPU, IO, NETWORK

_SHORTEST_WINDOW = 0.45
# Measuring gets at most this share of a core, unless the limits are too short for that.
_MEASURING_SHARE = 0.003
_TIDYING_INTERVAL = 60.0
_SOURCES = {IO: "/proc/PID/io is absent or closed", NETWORK: "the kernel refuses netlink's sock_diag"}


class Watching(Service):
    """In the agent: follows each rank's progress and work, and sends their states when the lead needs them."""

    def __init__(self, pod: Pod) -> None:
        super().__init__(pod)
        self._settle = settle_time(pod.settings.timeouts)
        self._round = -1
        self._trackers: dict[int, RankTracker] = {}
        self._processes = RankProcesses()
        self._gpus = GpuActivity(pod)
        self._stack_server = StackServer(pod)
        self._said: set[str] = set()
        self._time, self._read_at = 0.0, time.monotonic()
        self._next_measure = self._next_states_at = self._next_tidying = 0.0
        self._outline: object = None
        pod.background(self._stack_server.open())

    def pod_environment(self) -> dict[str, str]:
        launcher = self.pod.settings.job.launcher
        defaults = {}
        if launcher != "single" and os.environ.keys().isdisjoint(BUFFER_VARIABLES):
            defaults[_buffer_variable()] = "2000"
        if launcher == "horovod":
            # Its 30 s cover the rendezvous too, and any rank that is frozen for that long.
            defaults["HOROVOD_GLOO_TIMEOUT_SECONDS"] = str(OUT_OF_THE_WAY)
        unset = {name: value for name, value in defaults.items() if name not in os.environ}
        return {**unset, BEAT_VARIABLE: str(self.pod.settings.beat_interval)}

    def round_started(self, start: Start, ranks: list[Rank]) -> None:
        self._round, self._outline, self._processes = start.round, None, RankProcesses()
        self._trackers = {rank.number: RankTracker(rank, self.pod.settings, self._now()) for rank in ranks}
        for kind, counters in ((IO, kernel.io_bytes(os.getpid())), (NETWORK, kernel.tcp_bytes())):
            if counters is None:
                self._warn_of_unreadable(kind)

    def from_rank(self, rank: Rank, message: Message) -> None:
        tracker = self._trackers.get(rank.number)
        if tracker is None or tracker.rank is not rank:
            return
        if isinstance(message, RankStatus):
            tracker.heard(self._now(), message)
        elif isinstance(message, ReporterStarted):
            tracker.reporter_started(message.thread)
        elif isinstance(message, GroupJoined):
            tracker.group_joined(self._now(), message)
        elif isinstance(message, WatchNotice) and message.text not in self._said:
            self._said.add(message.text)
            (log.warning if message.warning else log.info)(message.text)
        elif isinstance(message, RoundFailed):
            self._send_states()
        elif isinstance(message, RankFinished):
            tracker.moved_at = self._now()

    def from_coordinator(self, message: Message) -> None:
        if isinstance(message, RankStatesRequest) and message.round == self._round and self._trackers:
            self.pod.background(self._reply_with_states(message))
        elif isinstance(message, Overview):
            self._stack_server.answer(message)
        elif isinstance(message, Stop):
            for tracker in self._trackers.values():
                # It cannot act on SIGTERM, so its time for exit handlers would only delay the verdict.
                if message.stop_reason == "failed" and tracker.rank.worker and tracker.is_stopped():
                    tracker.rank.worker.process.signal(signal.SIGKILL)
            self._trackers = {}

    def beat(self) -> None:
        now, trackers = self._now(), self._trackers.values()
        if not trackers:
            return
        for tracker in trackers:
            tracker.read_sections(now)
        if now >= self._next_measure:
            self._measure(now)
        if now >= self._next_tidying:
            self._tidy(now)
        # While every rank moves and none is in a section, there is nothing to say.
        outline = [(t.is_settled(now), bool(t.sections), bool(t.status.waits), t.rank.reported) for t in trackers]
        if outline != self._outline or (now >= self._next_states_at and any(map(any, outline))):
            self._outline, self._next_states_at = outline, now + self._settle / 2
            self._send_states()

    async def round_ended(self, deadline: float) -> None:
        self._trackers = {}

    def _now(self) -> float:
        """Leaves out time in which the agent did not run: the ranks may have been frozen with it."""
        read_at = time.monotonic()
        self._time += min(read_at - self._read_at, 2 * self.pod.settings.beat_interval + 0.5)
        self._read_at = read_at
        return self._time

    def _states(self) -> tuple[RankState, ...]:
        now = self._now()
        return tuple(tracker.state(now) for tracker in self._trackers.values())

    def _send_states(self) -> None:
        # Counts are needed only to blame a rank, and a mesh has many groups.
        states = tuple(replace(state, entered={}) for state in self._states())
        self.pod.send(StallHeartbeat(self.pod.step, *memory.usage(), self._round, states))

    def _children(self) -> dict[int, list[int]]:
        return self._processes.scan({t.pid: number for number, t in self._trackers.items() if t.pid})

    def _measure(self, now: float) -> None:
        """A rank whose counters move is at work, so in a running training loop nothing is measured."""
        resting = [t for t in self._trackers.values() if now - t.moved_at >= self._settle / 2 and not t.rank.reported]
        if not resting:
            return
        began = time.thread_time()
        children, tcp_bytes = self._children(), kernel.tcp_bytes()
        # Which GPU a rank uses is unknown, but one that waits in NCCL keeps exactly one busy.
        may_use_gpu = any(tracker.is_settled(now) and not tracker.is_stopped() for tracker in resting)
        on_gpu = may_use_gpu and self._gpus.busy() > sum(t.spins_gpu for t in self._trackers.values())
        for tracker in resting:
            if tracker.pid:
                own = children.get(tracker.rank.number, [])
                kinds = tracker.meter.measure(time.monotonic(), tracker.pid, own, tcp_bytes)
                of_groups = tracker.meter.machinery_sockets
                if tracker.calls.measure(tracker.pid, own, tracker.status.callers, tcp_bytes, of_groups):
                    kinds.append(CALLS)
                tracker.worked(now, [*kinds, GPU] if on_gpu else kinds)
                why = self._gpus.unreadable(uses_cuda=tracker.status.uses_cuda)
                tracker.unreadable = [*tracker.meter.unreadable, *[GPU] * bool(why)]
                for kind in tracker.unreadable:
                    self._warn_of_unreadable(kind, why if kind == GPU else "")
        affordable = (time.thread_time() - began) / _MEASURING_SHARE
        self._next_measure = now + max(min(_SHORTEST_WINDOW, 2 * self._settle), min(affordable, self._settle))

    def _warn_of_unreadable(self, kind: str, why: str = "") -> None:
        if kind not in self._said:
            self._said.add(kind)
            log.warning(
                f"Cannot read the ranks' use of {kind} ({why or _SOURCES[kind]}). A rank that shows no work may still "
                "do some, so it gets the `collective` limit instead of `hang`."
            )

    def _tidy(self, now: float) -> None:
        """Each fork leaves a file, and a job may fork without end."""
        self._next_tidying = now + _TIDYING_INTERVAL
        for tracker in self._trackers.values():
            with contextlib.suppress(OSError):
                for file in [file for name in (DUMPS, ANSWERS) for file in tracker.rank.directory.glob(f"{name}/*")]:
                    try:
                        os.kill(int(file.name), 0)
                    except ProcessLookupError:
                        file.unlink()

    async def _reply_with_states(self, request: RankStatesRequest) -> None:
        trackers = list(self._trackers.values())
        taken = await stacks.take(trackers, self._children(), self._now)
        if trackers == list(self._trackers.values()):
            for tracker in trackers:
                tracker.read_sections(self._now())
            self.pod.send(RankStatesReply(request.round, request.number, self._states(), tuple(taken)))


def _buffer_variable() -> str:
    """Older releases of torch leave the flight recorder off, and newer ones warn of the older name."""
    current, former = BUFFER_VARIABLES
    with contextlib.suppress(metadata.PackageNotFoundError, ValueError):
        if tuple(map(int, metadata.version("torch").split(".")[:2])) < (2, 8):
            return former
    return current

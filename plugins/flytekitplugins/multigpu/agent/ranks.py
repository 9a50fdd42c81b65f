"""The ranks of one round in this pod: starting them, hearing how they end, and stopping them."""

from __future__ import annotations

import asyncio
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from ..hangs.core import side_failure_files
from ..protocol.failure import Failure
from ..protocol.messages import RankAwaits, RankFinished, RoundFailed, Start, StopReason
from ..protocol.raising import RankRaising
from ..protocol.rank_messages import OTHERS_AT_WORK, ExitHandlersEnded, RankAssignment
from ..protocol.wire import Message
from ..system import crash_dump, memory, memory_wording
from ..system.logs import KEPT_LINES, log
from ..system.spawner import ChildProcess
from ..system.wording import how_it_ended
from . import aborts
from .context import Pod
from .rank_start import start_rank

# After a failure the ranks' work is void: this is only time for exit handlers to flush their logs.
GRACE_AFTER_FAILURE = 2.0
_FAULTS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGABRT)
# How often to wait a moment for the output that holds an abort's reason.
_LOOKS_FOR_A_REASON = 10


@dataclass
class Rank:
    number: int
    directory: Path
    """The rank's own, for this round."""
    worker: ChildProcess | None = None
    result: RankFinished | None = None
    """Held back while its exit handlers run."""
    reported: bool = False
    """Whether its outcome is known."""


class RankGroup:
    def __init__(self, pod: Pod, start: Start, on_message: Callable[[Rank, Message], None]) -> None:
        self._pod = pod
        self._start = start
        self._on_message = on_message
        self._stopping = False
        self._oom_kills = memory.oom_kills()
        self.ranks = [Rank(n, pod.directory / f"round-{start.round}" / f"rank-{n}") for n in start.assignment.ranks]

    async def launch(self, environment_of: Callable[[int], dict[str, str]]) -> None:
        pod, start = self._pod, self._start
        for rank in self.ranks:
            rank.directory.mkdir(parents=True, exist_ok=True)
            if rank.number == 0:
                (rank.directory / OTHERS_AT_WORK).touch()
            rank.worker = await start_rank(pod, rank.number, environment_of(rank.number))
            rank.worker.link.send(
                RankAssignment(
                    round=start.round,
                    rank=rank.number,
                    world_size=start.world_size,
                    pod=pod.identity.name,
                    launcher=pod.settings.job.launcher,
                    command=pod.invocation.task_command,
                    output_prefix=pod.invocation.output_prefix,
                    held_outputs_uri=pod.attempt_store.uri(f"round-{start.round}.held"),
                    directory=str(rank.directory),
                    pod_directory=str(pod.directory),
                    shares_pod=start.assignment.slots > 1,
                    timeouts=pod.settings.timeouts,
                    report_only=pod.settings.report_only,
                    has_checkpoints=pod.invocation.checkpoints is not None,
                    auto_resume=pod.settings.auto_resume,
                )
            )
            pod.background(self._attend(rank, rank.worker))

    def mute(self) -> None:
        """From here on the ranks' endings are the stop's doing: neither a success nor a cause."""
        self._stopping = True

    async def stop(self, stop_reason: StopReason, deadline: float) -> None:
        """Signals only the ranks: their DataLoader workers must live for a last checkpoint to be written."""
        workers = [rank.worker for rank in self.ranks if rank.worker]
        for rank in self.ranks:
            # It would cut an exit handler short, perhaps in the middle of a file that the next round reads.
            is_exiting = rank.reported or (rank.result and stop_reason is StopReason.FAILED)
            if rank.worker and not is_exiting:
                rank.worker.process.signal(signal.SIGTERM)
        grace = max(0.0, deadline - time.monotonic())
        if stop_reason is StopReason.FAILED:
            grace = min(grace, GRACE_AFTER_FAILURE)
        if workers:
            await asyncio.wait([asyncio.ensure_future(worker.process.wait()) for worker in workers], timeout=grace)
        for rank in self.ranks:
            if rank.worker and rank.worker.process.status is None and stop_reason is not StopReason.FAILED:
                loss = "Its threads and exit handlers had ended" if rank.reported else "What it was saving is lost"
                log.warning(f"Killing rank {rank.number}, which has not exited within `shutdown`. {loss}.")

    async def flush_output(self) -> None:
        await asyncio.gather(*(rank.worker.output_tail() for rank in self.ranks if rank.worker))

    async def _attend(self, rank: Rank, worker: ChildProcess) -> None:
        listening = self._pod.background(self._listen(rank, worker))
        status = await worker.process.wait()
        # Its children may hold the socket open, so ending the input is the only way to know that all has been read.
        worker.link.end_input()
        await listening
        worker.link.close()
        if self._stopping:
            return
        # Libraries often crash as they are torn down. A kill from outside may have cut any work short.
        if rank.reported or (rank.result and status not in (-signal.SIGKILL, -signal.SIGTERM)):
            if status != 0:
                log.warning(f"rank {rank.number} {how_it_ended(status)} in its exit handlers, after its result.")
            self._report(rank, rank.result)
        else:
            self._hear(rank, RoundFailed(self._start.round, await self._explain_death(rank, worker, status)))

    async def _explain_death(self, rank: Rank, worker: ChildProcess, status: int) -> Failure:
        for _ in range(_LOOKS_FOR_A_REASON):
            tail = await worker.output_tail(0.02)
            output = worker.output.tail(KEPT_LINES) if -status in _FAULTS else ""
            reason = aborts.reason_in(output) if status == -signal.SIGABRT else ""
            if reason or status != -signal.SIGABRT or worker.output.drained:
                break
        crash = self._crash(rank, status, crash_dump.read(rank.directory, output)).with_output_tail(tail)
        return aborts.explain(crash, reason) if reason else crash

    async def _listen(self, rank: Rank, worker: ChildProcess) -> None:
        async for message in worker.link:
            if isinstance(message, RoundFailed) and message.failure.provenance == "bare":
                # An exit with only a status has mostly printed its reason.
                message = replace(message, failure=message.failure.with_output_tail(await worker.output_tail(0.02)))
            self._hear(rank, message)

    def _hear(self, rank: Rank, message: Message) -> None:
        """Services hear first, so that how far a rank got reaches the lead ahead of its outcome."""
        self._on_message(rank, message)
        if isinstance(message, RankFinished):
            rank.result = message
        elif isinstance(message, RoundFailed | ExitHandlersEnded):
            self._report(rank, message if isinstance(message, RoundFailed) else rank.result)
        elif isinstance(message, RankAwaits) or (isinstance(message, RankRaising) and not self._stopping):
            self._pod.send(message)

    def _report(self, rank: Rank, outcome: RankFinished | RoundFailed | None) -> None:
        if outcome and not rank.reported and not self._stopping:
            rank.reported = True
            if isinstance(outcome, RoundFailed) and outcome.failure.role != "bystander":
                # Its own exception may only say that a queue stayed empty.
                notes = [each.as_note() for each in side_failure_files.read(rank.directory)]
                outcome = replace(outcome, failure=outcome.failure.noting(*notes))
            self._pod.send(outcome)

    def _crash(self, rank: Rank, status: int, dump: str) -> Failure:
        name = self._pod.identity.name
        moment = "in its exit handlers" if rank.result else "before the task returned"
        failure = Failure(
            "RankCrashed",
            f"rank {rank.number} on pod {name} {how_it_ended(status)} {moment}.",
            "see its last output below. Native code that crashes or calls exit() ends a rank this way.",
            location=crash_dump.location_in(dump),
            detail=dump,
            restartable=True,
            # NCCL's watchdog and Gloo abort a healthy rank whose peer has gone.
            role="suspect" if status == -signal.SIGABRT else "cause",
            hardware_suspected=-status in _FAULTS,
            rank=rank.number,
            pod=name,
            symptom=str(status),
        )
        if status == -signal.SIGKILL:
            remedy = memory_wording.for_a_kill(self._oom_kills)
            return replace(failure, remedy=remedy, killed_for_memory=memory.has_killed_since(self._oom_kills))
        if status == -signal.SIGBUS:
            return replace(failure, remedy=memory_wording.for_a_bus_error())
        return failure

"""A rank: flytekit's own entry point, with its outcome reported to the agent instead of to Flyte."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import signal
import sys
from pathlib import Path

from ..child import Channel
from ..failure import Failure
from ..gang.messages import RankFinished, RoundFailed
from . import checkpointing, errors, frames
from .flytekit_hooks import Execution, FlytekitRun
from .messages import EXCEPTIONS_VARIABLE, IN_RANK_VARIABLE, RankAssignment
from .watching import assembly as watching


def main(channel: Channel) -> None:
    assignment = channel.receive(RankAssignment)
    os.environ[IN_RANK_VARIABLE] = str(assignment.rank)
    faulthandler.enable(os.open(Path(assignment.directory, frames.CRASH_DUMP), os.O_WRONLY | os.O_CREAT, 0o600))
    signals = _SignalRecord()
    checkpointing.install(assignment, channel)
    on_return = watching.install(assignment, channel)
    execution = FlytekitRun(assignment, on_return).run()
    # Sent before the exit handlers run: they can hang, and they close the sockets that bystanders then complain of.
    if execution.finished and not signals.has_seen(signal.SIGTERM):
        channel.send(RankFinished(assignment.round, assignment.rank, execution.outputs))
    else:
        _leave_exception_for_caller(assignment, execution.error)
        failure = _failure(assignment, execution)
        if errors.is_bystanders(execution.error):
            _print_briefly(failure)
        channel.send(RoundFailed(assignment.round, failure))


def _print_briefly(failure: Failure) -> None:
    with contextlib.suppress(OSError, ValueError):  # The user's code may have closed the stream.
        print(f"Lost contact with another rank: {failure.summary[:500]}", file=sys.stderr, flush=True)


def _failure(assignment: RankAssignment, execution: Execution) -> Failure:
    if execution.finished:
        return Failure(
            "RankCrashed",
            f"rank {assignment.rank} on pod {assignment.pod} was sent SIGTERM and then returned, perhaps too early.",
            "find out who signals the rank. To stop the job, signal the pod.",
            restartable=True,
            rank=assignment.rank,
            pod=assignment.pod,
        )
    document = execution.error_document
    error = execution.error or RuntimeError(document.detail.strip().rpartition("\n")[2] if document else "no result")
    return errors.describe(assignment, error, document)


def _leave_exception_for_caller(assignment: RankAssignment, error: BaseException | None) -> None:
    if (directory := os.environ.get(EXCEPTIONS_VARIABLE)) and isinstance(error, Exception):
        import cloudpickle

        with contextlib.suppress(Exception):
            Path(directory, str(assignment.rank)).write_bytes(cloudpickle.dumps(error))


class _SignalRecord:
    """Notices signals whatever handler the user's code installs: Trainer answers SIGTERM by returning normally."""

    def __init__(self) -> None:
        self._read_end, self._write_end = os.pipe()
        os.set_blocking(self._read_end, False)
        os.set_blocking(self._write_end, False)
        signal.set_wakeup_fd(self._write_end, warn_on_full_buffer=False)
        os.register_at_fork(after_in_child=self._stop_in_fork)

    def _stop_in_fork(self) -> None:
        if (current := signal.set_wakeup_fd(-1)) != self._write_end:
            signal.set_wakeup_fd(current)

    def has_seen(self, number: int) -> bool:
        try:
            return number in os.read(self._read_end, 65536)
        except OSError:
            return False

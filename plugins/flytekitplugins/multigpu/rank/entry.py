"""A rank's life: it runs the task, and reports the outcome to its agent."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable

from ..protocol.failure import Failure
from ..protocol.messages import RankAwaits, RankFinished, RoundFailed
from ..protocol.rank_messages import IN_RANK_VARIABLE, ExitHandlersEnded, RankAssignment
from ..system import crash_dump
from ..system.child import Channel
from . import errors, exits, helper_deaths, local_exception, provenance, raising, sigterm, threads
from .credentials import report_credentials
from .task_run import Execution, RankHooks, TaskRun


def run(
    channel: Channel,
    make_task: Callable[[RankAssignment, Channel], TaskRun],
    install_features: Callable[[RankAssignment, Channel], RankHooks],
) -> None:
    assignment = channel.receive(RankAssignment)
    os.environ[IN_RANK_VARIABLE] = str(assignment.rank)
    task = make_task(assignment, channel)
    report_credentials(channel.send)
    crash_dump.enable(assignment.directory)
    sigterm.install()
    helper_deaths.install()
    hooks = install_features(assignment, channel)

    def describe(execution: Execution) -> Failure:
        failure = _failure(assignment, task, execution)
        hooks.failed(execution.error, failure.restartable)
        local_exception.leave(assignment, execution.error and errors.cause_of(execution.error), failure)
        return failure

    raising.install(assignment, channel, lambda error: describe(Execution(error=error)))
    execution = task.run(hooks.function_ended)
    if execution.finished and not sigterm.ending_signal():
        threads.wait(assignment, channel)
        channel.send(RankFinished(assignment.round, assignment.rank, execution.outputs, execution.files))
        channel.send(RankAwaits(assignment.round, assignment.rank, "its exit handlers"))
        threads.run_exit_handlers()
        task.exit_handlers_ended()
    if execution.finished and not sigterm.ending_signal():
        channel.send(ExitHandlersEnded())
    else:
        # Sent before the exit handlers run: they can hang, and they close sockets that bystanders then complain of.
        failure = describe(execution)
        if failure.role == "bystander":
            _print_briefly(failure)
        channel.send(RoundFailed(assignment.round, failure))


def _print_briefly(failure: Failure) -> None:
    with contextlib.suppress(OSError, ValueError):  # The user's code may have closed the stream.
        print(f"Lost contact with another rank: {failure.summary[:500]}", file=sys.stderr, flush=True)


def _failure(assignment: RankAssignment, task: TaskRun, execution: Execution) -> Failure:
    error, document = execution.error, execution.error_document
    if execution.finished:
        return errors.ended_by_signal(assignment, "returned")
    if isinstance(error, SystemExit) and execution.owes_outputs and exits.is_success(error):
        return errors.owing_outputs(assignment, error, task.as_plain_task(error))
    error = error or RuntimeError(document.detail.strip().rpartition("\n")[2] if document else "no result")
    if (cause := errors.cause_of(error)) is not error or document is None:
        document = task.as_plain_task(cause)
    return provenance.weigh(errors.describe(assignment, error, document), error)

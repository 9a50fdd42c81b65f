"""Runs a task through the SDK's own entry point, as one rank among many."""

from __future__ import annotations

import asyncio
import inspect
import logging
import os
import signal
import sys
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from types import ModuleType
from typing import Any

import flyte.errors
import wrapt

from ...outputs.rank.returned import ReturnValue
from ...protocol.failure import Failure
from ...protocol.messages import HeldOutputs, ReturnedFiles
from ...protocol.rank_messages import EXCEPTIONS_VARIABLE, RankAssignment
from ...rank import errors, exits, unwinding
from ...rank.lost_peers import is_bystanders
from ...rank.task_run import Execution
from ...settings.job import COLLECTIVE_TIMEOUT_VARIABLE
from ...storage import blobs
from ...system.child import Channel
from ..shared import held_outputs, input_copies, surroundings
from ..shared.transfers import Transfers
from . import checkpoint, child_tasks, internals, main_thread, task_report
from .files import RankFiles
from .returned_directories import ReturnedDirectories

_REMEDY = "fix the error in the trace below. It gets no restart in place, only the task's `retries`."
_NO_DEBUGGER = (
    "Flyte's remote debugger would start in every rank, and wait there. Run without --debug, or use "
    "`flyte run --local` and breakpoint()"
)


class Flyte2Run:
    """A rank's `TaskRun`."""

    def __init__(self, assignment: RankAssignment, channel: Channel) -> None:
        self._while_loading = surroundings.install(assignment, channel)
        self._assignment = assignment
        self._channel = channel
        self._is_local = EXCEPTIONS_VARIABLE in os.environ
        self._transfers = Transfers(assignment.timeouts)
        self._files = RankFiles(assignment, self._transfers, is_local=self._is_local)
        self._directories = ReturnedDirectories()
        self._value = ReturnValue(assignment, channel, self._directories)
        self._execution = Execution()
        self._pid = os.getpid()

    def exit_handlers_ended(self) -> None:
        self._value.flush_open_files()

    def as_plain_task(self, error: BaseException) -> Failure:
        """Any exception is retried, as the SDK has it. Only its own class for that asks for a restart in place."""
        failure = replace(internals.failure_of(error), detail="")
        asks_for_retry = type(error) is flyte.errors.RuntimeUserError
        is_ordinary = failure.recoverable and failure.origin == "user" and not asks_for_retry
        if isinstance(error, flyte.errors.RuntimeSystemError):  # The function may raise it too.
            return replace(failure, remedy="see the trace below: it reports a fault of the system, not of the code.")
        return replace(failure, restartable=asks_for_retry, remedy=_REMEDY if is_ordinary else "")

    def run(self, on_function_end: Callable[[], None]) -> Execution:
        sys.argv = list(self._assignment.command)
        try:
            result = self._run_action(on_function_end)
            if not isinstance(result, Failure):
                self._hold_back(result)
                self._execution.finished = True
            elif self._has_no_error_of_its_own():
                self._execution.error, self._execution.error_document = None, result
        except BaseException as error:
            if os.getpid() != self._pid:
                raise
            if self._has_no_error_of_its_own():
                self._execution.error = error
        return self._execution

    def _has_no_error_of_its_own(self) -> bool:
        """The function is cancelled when the controller fails, or an exit in one of its asyncio tasks ends the loop."""
        return self._execution.error is None or isinstance(self._execution.error, asyncio.CancelledError)

    def _run_action(self, on_function_end: Callable[[], None]) -> bytes | Failure:
        command = self._assignment.command
        if internals.wants_debugger(command):
            raise flyte.errors.NonRecoverableError(_NO_DEBUGGER)
        self._files.hook_transfers(self._directories)
        task_report.install(self._assignment, self._transfers)
        if seconds := os.environ.get(COLLECTIVE_TIMEOUT_VARIABLE):
            wrapt.register_post_import_hook(_nccl_timeout_setter(int(seconds)), "torch.distributed.distributed_c10d")
        logging.getLogger("flyte").addFilter(self._is_worth_logging)

        def load() -> Any:
            with self._while_loading():
                task = internals.load_task(command)
            self._hook_function(task, on_function_end)
            return task

        return internals.run_action(
            command,
            load,
            is_local=self._is_local,
            stand_in=None if self._assignment.launcher == "single" else child_tasks.Refusal(),
            on_controller=child_tasks.declare_waits,
            around_inputs=lambda step: self._insist("read the task's inputs", step),
            around_outputs=self._convert_outputs,
        )

    def _hook_function(self, task: Any, on_end: Callable[[], None]) -> None:
        """The task may be a plain one, to which an override has given the config."""
        function, output_types = task.func, dict(task.native_interface.outputs)
        on_interrupt = signal.getsignal(signal.SIGINT)

        @unwinding.calls_the_task
        async def call_until_exit(values: dict[str, Any]) -> Any:
            self._execution.owes_outputs = bool(output_types)
            try:
                if inspect.iscoroutinefunction(function):
                    return await function(**values)
                with main_thread.without_event_loop(on_interrupt):
                    return function(**values)
            except StopIteration as error:  # It leaves a coroutine as a RuntimeError.
                self._execution.error = error
                raise
            except SystemExit as exit:
                if output_types or os.getpid() != self._pid or not exits.is_success(exit):
                    raise
                return None

        async def call_as_rank(**values: Any) -> Any:
            task.func = function
            self._files.register_inputs(values)
            own_checkpoint = checkpoint.of_rank(self._assignment, self._channel)
            try:
                with internals.rank_context(own_checkpoint, is_local=self._is_local):
                    value = await call_until_exit(values)
                directories = self._directories.choose(value, warn=self._assignment.rank == 0)
                on_end()
                self._value.settle(value, output_types)
                input_copies.check_links()
            except BaseException as error:
                self._execution.error = self._execution.error or error
                on_end()
                await task_report.keep_after_failure()
                raise
            for each in directories:
                self._value.uploading(each.path, each.uri, each.stamps)
            return value

        task.func = call_as_rank

    async def _convert_outputs(self, step: internals.Step) -> Any:
        if self._assignment.rank != 0:
            return None
        try:
            return await self._insist("store the task's outputs", step)
        except Exception as error:
            self._execution.error = error
            raise

    async def _insist(self, purpose: str, step: internals.Step) -> Any:
        return await self._transfers.insist_async(purpose, self._assignment.output_prefix, step)

    def _is_worth_logging(self, record: logging.LogRecord) -> bool:
        """Every other rank's trace would bury the cause. `a0` also announces each rank's start and end."""
        if (error := self._execution.error) and internals.logs_the_tasks_error(record):
            return not is_bystanders(errors.cause_of(error))
        return not internals.logs_start_or_end(record)

    def _hold_back(self, outputs: bytes) -> None:
        if self._assignment.rank != 0:
            return
        uri = self._assignment.held_outputs_uri

        def store() -> ReturnedFiles | None:
            blobs.write(uri, outputs)
            return self._value.record_uploads()

        held_outputs.warn_if_large(len(outputs), "File")
        held_outputs.remove_old(self._assignment)
        self._execution.files = self._transfers.insist("store the task's outputs", uri, store)
        self._execution.outputs = HeldOutputs(uri, "outputs.pb")


def _nccl_timeout_setter(seconds: int) -> Callable[[ModuleType], None]:
    return lambda c10d: vars(c10d).update(default_pg_nccl_timeout=timedelta(seconds=seconds))

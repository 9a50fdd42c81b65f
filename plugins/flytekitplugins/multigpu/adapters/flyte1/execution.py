"""The one place that reaches into flytekit, so that its own entry point can run as one rank among many."""

from __future__ import annotations

import logging
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from flyteidl.core.errors_pb2 import ContainerError, ErrorDocument
from flyteidl.core.execution_pb2 import ExecutionError
from flytekit import FlyteContextManager
from flytekit.bin import entrypoint
from flytekit.core import utils
from flytekit.core.base_task import IgnoreOutputs, PythonTask
from flytekit.core.data_persistence import FileAccessProvider
from flytekit.exceptions.system import FlyteNonRecoverableSystemException
from flytekit.exceptions.user import FlyteRecoverableException, FlyteUserRuntimeException
from flytekit.models.literals import LiteralMap

from ... import supervisor
from ...outputs.rank.returned import ReturnValue
from ...protocol.failure import Failure
from ...protocol.messages import HeldOutputs, ReturnedFiles
from ...protocol.rank_messages import RankAssignment
from ...rank import errors, exits, unwinding
from ...rank.lost_peers import is_bystanders
from ...rank.task_run import Execution
from ...redaction import current_redactor
from ...storage import blobs
from ...system.child import Channel
from ..shared import held_outputs
from ..shared.transfers import Transfers
from . import async_exits, checkpoint, inputs, surroundings, transfers
from .file_types import FlyteFileTypes
from .invocation import is_mapped

_RESULT_FILES = ("outputs.pb", "futures.pb")


class FlytekitRun:
    """A rank's `TaskRun`: flytekit's own entry point, with its results kept from Flyte."""

    def __init__(self, assignment: RankAssignment, channel: Channel) -> None:
        surroundings.install(assignment, channel)
        self._assignment = assignment
        self._channel = channel
        self._value = ReturnValue(assignment, channel, FlyteFileTypes())
        self._transfers = Transfers(assignment.timeouts)
        self._on_return: Callable[[], None] = lambda: None
        self._execution = Execution()
        self._dispatched = self._is_converting = False
        self._results: dict[str, Any] = {}
        """What flytekit would have written for Flyte, by file name."""

    def exit_handlers_ended(self) -> None:
        self._value.flush_open_files()

    def as_plain_task(self, error: BaseException) -> Failure:
        code = FlyteUserRuntimeException(error).error_code
        asks_for_retry = isinstance(error, FlyteRecoverableException)
        return Failure(code, "", recoverable=asks_for_retry, restartable=asks_for_retry)

    def run(self, on_function_end: Callable[[], None]) -> Execution:
        self._on_return = on_function_end
        self._inputs = inputs.install(self._assignment)
        checkpoint.install(self._assignment, self._channel)
        self._hook_dispatch()
        self._hook_results()
        transfers.hook_flytekit(self._transfers, self._on_upload)
        self._hook_tracebacks()
        logging.getLogger("flytekit").addFilter(self._is_worth_logging)
        name, *arguments = sys.argv = list(self._assignment.command)
        command = entrypoint.map_execute_task_cmd if is_mapped(sys.argv) else entrypoint.execute_task_cmd
        pid = os.getpid()
        try:
            command.main(arguments, prog_name=name, standalone_mode=False)
        except BaseException as error:
            if os.getpid() != pid:
                raise
            self._execution.finished = False
            if self._execution.error is None and isinstance(error, Exception):
                # Such as the last upload. A plain task would exit with 1 here, and be retried.
                self._execution.error_document = Failure("SYSTEM", "", detail=traceback.format_exc(), origin="system")
            self._execution.error = self._execution.error or error
        return self._execution

    def _hook_dispatch(self) -> None:
        dispatch_execute = PythonTask.dispatch_execute

        def dispatch_as_rank(task: PythonTask[Any], *args: Any, **kwargs: Any) -> Any:
            if not self._dispatched:  # Later calls are tasks that the user's function calls in turn.
                self._dispatched = True
                self._hook_task(task)
            return dispatch_execute(task, *args, **kwargs)

        PythonTask.dispatch_execute = dispatch_as_rank

    def _hook_task(self, task: Any) -> None:
        execute, post_execute = async_exits.passed_to_caller(task, task.execute), task.post_execute

        @unwinding.calls_the_task
        def execute_until_exit(values: dict[str, Any]) -> Any:
            self._execution.owes_outputs, pid = bool(task.python_interface.outputs), os.getpid()
            try:
                return execute(**values)
            except SystemExit as exit:
                if self._execution.owes_outputs or os.getpid() != pid or not exits.is_success(exit):
                    raise
                return None

        def execute_as_rank(**values: Any) -> Any:
            del task.execute
            self._inputs.register(values)
            try:
                value = execute_until_exit(values)
                self._on_return()
                self._value.settle(value, task.python_interface.outputs)
                return value
            except IgnoreOutputs:
                self._execution.finished = True
                self._on_return()
                self._value.settle(None, task.python_interface.outputs)
                raise
            except BaseException as error:
                self._execution.error = error
                self._on_return()
                raise

        def drop_result(parameters: Any, result: Any) -> LiteralMap:
            post_execute(parameters, result)
            return LiteralMap(literals={})

        task.execute = execute_as_rank
        if self._assignment.rank != 0:
            task.post_execute = drop_result
        self._hook_conversions(task)

    def _hook_conversions(self, task: Any) -> None:
        """Some transformers, such as a dataframe's, reach the store by themselves."""
        to_values, to_literals, uri = (
            task._literal_map_to_python_input,
            task._output_to_literal_map,
            self._assignment.output_prefix,
        )

        def convert_inputs(*arguments: Any) -> Any:
            del task._literal_map_to_python_input
            return self._transfers.insist("read the task's inputs", uri, lambda: to_values(*arguments))

        async def convert_outputs(*arguments: Any) -> Any:
            self._is_converting = True
            try:
                if self._value.is_lazy:
                    return await to_literals(*arguments)
                return await self._transfers.insist_async(
                    "store the task's outputs", uri, lambda: to_literals(*arguments)
                )
            finally:
                self._is_converting = False

        task._literal_map_to_python_input, task._output_to_literal_map = convert_inputs, convert_outputs

    def _on_upload(self, path: str, uri: str) -> None:
        if self._is_converting:
            self._value.uploading(path, uri)

    def _hook_tracebacks(self) -> None:
        """Errors in loading the task and in converting values pass only here."""
        format_traceback = getattr(entrypoint, "get_traceback_str", None)
        if format_traceback is None:
            return

        def remember(error: Exception) -> Any:
            wrapped = isinstance(error, FlyteUserRuntimeException | FlyteNonRecoverableSystemException)
            self._execution.error = self._execution.error or getattr(error, "value" if wrapped else "", error)
            # A file name can hold lone surrogates, over which flytekit would fail to make its error.
            return format_traceback(error).encode(errors="backslashreplace").decode()

        entrypoint.get_traceback_str = remember

    def _is_worth_logging(self, record: logging.LogRecord) -> bool:
        """Every other rank's trace, presented as the user's error, would bury the cause."""
        error = self._execution.error
        return record.funcName != "_dispatch_execute" or not (error and is_bystanders(errors.cause_of(error)))

    def _hook_results(self) -> None:
        """They stay in memory, so that a full disk cannot change them."""
        write_proto, put_data = utils.write_proto_to_file, FileAccessProvider.put_data
        deck = blobs.join(self._assignment.output_prefix, "deck.html")

        def write_as_rank(message: Any, path: str) -> None:
            if _is_engine_directory(os.path.dirname(path)):
                self._results[os.path.basename(path)] = message
            else:
                write_proto(message, path)

        def put_as_rank(
            access: FileAccessProvider, local_path: Any, remote_path: str, *args: Any, **kwargs: Any
        ) -> Any:
            if _is_engine_directory(local_path):
                self._hold_back()
                if not any(Path(local_path).glob("*")):
                    return remote_path
            if remote_path.replace("//deck.html", "/deck.html") == deck:
                if self._assignment.rank != 0:
                    return remote_path
                if not supervisor.is_guard():
                    page = Path(local_path)
                    page.write_text(current_redactor().hide(page.read_text("utf-8")), "utf-8")
            return put_data(access, local_path, remote_path, *args, **kwargs)

        utils.write_proto_to_file, FileAccessProvider.put_data = write_as_rank, put_as_rank

    def _hold_back(self) -> None:
        for name, message in self._results.items():
            if isinstance(message, ErrorDocument):
                self._execution.error_document = _as_failure(message.error)
            elif name in _RESULT_FILES:
                if self._assignment.rank == 0:
                    self._store_result(name, message)
                self._execution.finished = True

    def _store_result(self, name: str, message: Any) -> None:
        uri = self._assignment.held_outputs_uri
        objects = {}
        for literal in getattr(message, "literals", {}).values():
            if (file_name := literal.offloaded_metadata.uri.rpartition("/")[2]) in self._results:
                # Under flytekit's fixed name, a cut-off rank 0 of an old round could overwrite it.
                literal.offloaded_metadata.uri = f"{uri}-{file_name}"
                objects[literal.offloaded_metadata.uri] = self._results[file_name]

        def store() -> ReturnedFiles | None:
            for address, content in {**objects, uri: message}.items():
                blobs.write(address, content.SerializeToString())
            return self._value.record_uploads()

        held_outputs.warn_if_large(message.ByteSize())
        held_outputs.remove_old(self._assignment)
        self._execution.files = self._transfers.insist("store the task's outputs", uri, store)
        self._execution.outputs = HeldOutputs(uri, name)


def _is_engine_directory(path: object) -> bool:
    state = FlyteContextManager.current_context().execution_state
    return bool(state) and str(path) == str(state.engine_dir)


def _as_failure(error: Any) -> Failure:
    return Failure(
        error.code,
        "",
        detail=error.message,
        recoverable=error.kind == ContainerError.RECOVERABLE,
        origin="system" if error.origin == ExecutionError.SYSTEM else "user",
        restartable=error.kind == ContainerError.RECOVERABLE and error.origin != ExecutionError.SYSTEM,
    )

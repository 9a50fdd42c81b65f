"""The one place that reaches into flytekit, so that its own entry point can run as one rank among many."""

from __future__ import annotations

import dataclasses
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
from flytekit.core.base_task import IgnoreOutputs, PythonTask
from flytekit.core.data_persistence import FileAccessProvider
from flytekit.exceptions.system import FlyteNonRecoverableSystemException
from flytekit.exceptions.user import FlyteUserRuntimeException
from flytekit.models.literals import LiteralMap

from ..failure import Failure
from ..gang.messages import HeldOutputs
from ..storage import blobs
from . import inputs
from .errors import is_bystanders
from .messages import RankAssignment

_RESULT_FILES = ("outputs.pb", "futures.pb")


@dataclasses.dataclass
class Execution:
    """How flytekit's entry point ended."""

    finished: bool = False
    outputs: HeldOutputs | None = None
    error: BaseException | None = None
    error_document: Failure | None = None


class FlytekitRun:
    def __init__(self, assignment: RankAssignment, on_return: Callable[[], None]) -> None:
        """`on_return` is called when the task's function has ended, before its outputs are stored."""
        self._assignment = assignment
        self._on_return = on_return
        self._inputs = inputs.install(assignment)
        self._execution = Execution()
        self._dispatched = False

    def run(self) -> Execution:
        self._hook_dispatch()
        self._hook_uploads()
        self._hook_tracebacks()
        logging.getLogger("flytekit").addFilter(self._is_worth_logging)
        name, *arguments = sys.argv = list(self._assignment.command)
        is_map = os.path.basename(name) == "pyflyte-map-execute"
        command = entrypoint.map_execute_task_cmd if is_map else entrypoint.execute_task_cmd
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
        execute, post_execute = task.execute, task.post_execute

        def execute_as_rank(**values: Any) -> Any:
            del task.execute
            self._inputs.register(values)
            try:
                return execute(**values)
            except IgnoreOutputs:
                self._execution.finished = True
                raise
            except BaseException as error:
                self._execution.error = error
                raise
            finally:
                self._on_return()

        def drop_result(parameters: Any, result: Any) -> LiteralMap:
            post_execute(parameters, result)
            return LiteralMap(literals={})

        task.execute = execute_as_rank
        if self._assignment.rank != 0:
            task.post_execute = drop_result

    def _hook_tracebacks(self) -> None:
        """Errors in loading the task and in converting values pass only here."""
        format_traceback = getattr(entrypoint, "get_traceback_str", None)
        if format_traceback is None:
            return

        def remember(error: Exception) -> Any:
            wrapped = isinstance(error, FlyteUserRuntimeException | FlyteNonRecoverableSystemException)
            self._execution.error = self._execution.error or getattr(error, "value" if wrapped else "", error)
            return format_traceback(error)

        entrypoint.get_traceback_str = remember

    def _is_worth_logging(self, record: logging.LogRecord) -> bool:
        """Every other rank's trace, presented as the user's error, would bury the cause."""
        return record.funcName != "_dispatch_execute" or not is_bystanders(self._execution.error)

    def _hook_uploads(self) -> None:
        put_data = FileAccessProvider.put_data
        deck = blobs.join(self._assignment.output_prefix, "deck.html")

        def put_as_rank(
            access: FileAccessProvider, local_path: Any, remote_path: str, *args: Any, **kwargs: Any
        ) -> Any:
            state = FlyteContextManager.current_context().execution_state
            if state and str(local_path) == str(state.engine_dir):
                self._hold_back(Path(local_path))
                if any(Path(local_path).iterdir()):  # Offloaded literals, which hold their real address.
                    put_data(access, local_path, remote_path, *args, **kwargs)
                return remote_path
            if self._assignment.rank != 0 and remote_path.replace("//deck.html", "/deck.html") == deck:
                return remote_path
            return put_data(access, local_path, remote_path, *args, **kwargs)

        FileAccessProvider.put_data = put_as_rank

    def _hold_back(self, engine_directory: Path) -> None:
        for file in engine_directory.iterdir():
            if file.name in _RESULT_FILES:
                if self._assignment.rank == 0:
                    self._store_result(file)
                self._execution.finished = self._execution.error_document is None
                file.unlink()
            elif file.name == "error.pb" or file.match("error-*.pb"):
                self._execution.error_document = _as_failure(ErrorDocument.FromString(file.read_bytes()).error)
                file.unlink()

    def _store_result(self, file: Path) -> None:
        uri = self._assignment.held_outputs_uri
        try:
            blobs.write(uri, file.read_bytes())
            self._execution.outputs = HeldOutputs(uri, file.name)
        except Exception as error:
            self._execution.error = error
            self._execution.error_document = Failure("SYSTEM", "", detail=f"Cannot write {uri}", origin="system")


def replace_checkpoint(make: Callable[[], Any]) -> None:
    """Makes the entry point take `current_context().checkpoint` from `make`."""
    if hasattr(entrypoint, "SyncCheckpoint"):
        entrypoint.SyncCheckpoint = lambda *args, **kwargs: make()
    else:
        print("With this flytekit, `current_context().checkpoint` does not follow restarts in place.", file=sys.stderr)


def checkpoint_prefixes() -> tuple[str | None, str | None]:
    """The running task's and the previous attempt's, in a process that has no agent to tell it."""
    checkpoint = getattr(FlyteContextManager.current_context().user_space_params, "_checkpoint", None)
    return getattr(checkpoint, "_checkpoint_dest", None), getattr(checkpoint, "_checkpoint_src", None)


def _as_failure(error: Any) -> Failure:
    return Failure(
        error.code,
        "",
        detail=error.message,
        recoverable=error.kind == ContainerError.RECOVERABLE,
        origin="system" if error.origin == ExecutionError.SYSTEM else "user",
    )

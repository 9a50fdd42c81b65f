"""The Workload of flytekit 1.x. The agent imports this module, so flytekit is imported only within methods."""

from __future__ import annotations

import contextlib
import gc
import os
import shutil
import sys
import traceback
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from ...protocol.failure import Failure
from ...protocol.messages import Verdict
from ...protocol.workload import CheckpointPrefixes, Workload
from ...storage import blobs, errors
from .invocation import checkpoint_prefixes, is_mapped

# flytekit reads its statsd settings from a section that it calls "secrets".
_STATSD_VARIABLES = ("FLYTE_SECRETS_HOST", "FLYTE_SECRETS_PORT")
_ERROR_FILE = "error.pb"


class Flyte1(Workload):
    rank_entry = "flytekitplugins.multigpu.adapters.flyte1.rank"
    task_server_entry = "flytekitplugins.multigpu.adapters.flyte1.task_server"

    def names(self) -> tuple[str, str]:
        return os.environ.get("FLYTE_INTERNAL_TASK_NAME", ""), os.environ.get("FLYTE_INTERNAL_EXECUTION_ID", "")

    def running_function(self) -> Callable[..., object] | None:
        for frame, _ in traceback.walk_stack(sys._getframe()):
            if frame.f_code.co_name == "execute" and frame.f_globals.get("__name__", "").startswith("flytekit"):
                function: Callable[..., object] | None = getattr(frame.f_locals.get("self"), "task_function", None)
                if function:
                    return function
        return None

    def publish(self, output_prefix: str, verdict: Verdict, closing: str = "") -> None:
        # All survivors of a lost lead come here, and GCS takes one write a second to an object. So they read first.
        if verdict.failure:
            uri = blobs.join(output_prefix, _ERROR_FILE)
            stored = _message_in(blobs.read_unless_refused(uri))
            if not (stored.startswith(verdict.failure.text()) and stored.endswith(closing)):
                blobs.write(uri, _error_document(verdict.failure, closing))
            return
        uri = blobs.join(output_prefix, verdict.outputs.file_name if verdict.outputs else "")
        if verdict.outputs and blobs.read_unless_refused(uri) is None:
            if (data := blobs.read(verdict.outputs.uri)) is None:
                raise errors.Missing(f"the task's outputs are gone from {verdict.outputs.uri}")
            blobs.write(uri, data)
        self.withdraw(output_prefix)  # It would outrank the outputs.

    def withdraw(self, output_prefix: str) -> bool:
        if is_there := blobs.read_unless_refused(uri := blobs.join(output_prefix, _ERROR_FILE)) is not None:
            blobs.remove(uri)
        return is_there

    def store_settings(self) -> Hashable:
        settings: Hashable = _file_access().data_config
        return settings

    def filesystem(self, uri: str, *, anonymous: bool) -> Any:
        return _file_access().get_filesystem_for_path(uri, anonymous=anonymous, skip_instance_cache=True)

    def checkpoint_prefixes(self) -> CheckpointPrefixes | None:
        from flytekit import FlyteContextManager

        parameters = FlyteContextManager.current_context().user_space_params
        checkpoint = getattr(parameters, "_checkpoint", None)
        if (current := getattr(checkpoint, "_checkpoint_dest", None)) is None:
            return None
        previous = getattr(checkpoint, "_checkpoint_src", None)
        return checkpoint_prefixes(current, previous, str(parameters.output_metadata_prefix or ""))

    def recoverable_error(self, text: str) -> Exception:
        from flytekit.exceptions.user import FlyteRecoverableException

        error: Exception = FlyteRecoverableException(text)
        return error

    def load_checks(self, command: Sequence[str], stack: contextlib.ExitStack) -> dict[str, Callable[[], object]]:
        from flytekit.bin import entrypoint
        from flytekit.tools.module_loader import load_object_from_module

        from . import folders

        parser = entrypoint.map_execute_task_cmd if is_mapped(command) else entrypoint.execute_task_cmd
        options = parser.make_context(command[0], list(command[1:])).params
        raw_prefix = options["raw_output_data_prefix"]
        raw_prefix = None if raw_prefix == "{{.rawOutputDataPrefix}}" else raw_prefix
        context = stack.enter_context(entrypoint.setup_execution(raw_prefix, options["output_prefix"]))
        for folder in folders.of_execution(context):  # The checks run again after each crash.
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
        sys.path.append(os.getcwd())
        resolver = load_object_from_module(options["resolver"])
        task = (resolver() if is_mapped(command) else resolver).load_task(loader_args=list(options["resolver_args"]))
        config = getattr(task, "python_function_task", task).task_config
        return dict(zip(config.request().user_checks, config.health_checks, strict=True))

    def has_statsd(self) -> bool:
        return any(map(os.environ.get, _STATSD_VARIABLES))

    def statsd(self, name: Callable[[str, str], str]) -> Any:
        from flytekit.configuration import StatsConfig
        from flytekit.interfaces.stats.taggable import get_stats

        project, domain = (os.environ.get(f"FLYTE_INTERNAL_TASK_{part}", "") for part in ("PROJECT", "DOMAIN"))
        return get_stats(StatsConfig.auto(), name(project, domain))

    def reseed(self) -> None:
        """Or ranks would draw the same names, and overwrite each other's files."""
        if flytekit_random := sys.modules.get("flytekit.interfaces.random"):
            flytekit_random.random.seed()


def _message_in(document: bytes | None) -> str:
    from flyteidl.core.errors_pb2 import ErrorDocument

    return str(ErrorDocument.FromString(document).error.message) if document else ""


def _error_document(failure: Failure, closing: str) -> bytes:
    from flyteidl.core.errors_pb2 import ContainerError, ErrorDocument
    from flyteidl.core.execution_pb2 import ExecutionError

    error = ContainerError(
        code=failure.code,
        message=f"{failure.text()}\n\n{closing}".rstrip(),
        kind=ContainerError.RECOVERABLE if failure.recoverable else ContainerError.NON_RECOVERABLE,
        origin=ExecutionError.SYSTEM if failure.origin == "system" else ExecutionError.USER,
        worker=failure.pod,
    )
    error.timestamp.GetCurrentTime()
    return bytes(ErrorDocument(error=error).SerializeToString())


def _file_access() -> Any:
    was_collecting = gc.isenabled()
    gc.disable()  # The import makes much that lives on and little garbage, so collecting only slows it.
    try:
        from flytekit.core.data_persistence import default_local_file_access_provider
    finally:
        if was_collecting:
            gc.enable()
    return default_local_file_access_provider


WORKLOAD = Flyte1()

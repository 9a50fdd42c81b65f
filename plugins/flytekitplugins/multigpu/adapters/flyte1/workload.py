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
from ...protocol.workload import CheckpointPrefixes, Spelling
from ..shared.result_files import FlyteWorkload
from .invocation import checkpoint_prefixes, is_mapped

# flytekit reads its statsd settings from a section that it calls "secrets".
_STATSD_VARIABLES = ("FLYTE_SECRETS_HOST", "FLYTE_SECRETS_PORT")


class Flyte1(FlyteWorkload):
    rank_entry = "flytekitplugins.multigpu.adapters.flyte1.rank"
    task_server_entry = "flytekitplugins.multigpu.adapters.flyte1.task_server"
    deck_name = "deck.html"
    package = "flytekit"
    spelling = Spelling("mem", "@task(shared_memory=True)", "@task(shared_memory=...)", "@task(environment=...)")

    def names(self) -> tuple[str, str]:
        return os.environ.get("FLYTE_INTERNAL_TASK_NAME", ""), os.environ.get("FLYTE_INTERNAL_EXECUTION_ID", "")

    def running_function(self) -> Callable[..., object] | None:
        for frame, _ in traceback.walk_stack(sys._getframe()):
            if frame.f_code.co_name == "execute" and frame.f_globals.get("__name__", "").startswith("flytekit"):
                function: Callable[..., object] | None = getattr(frame.f_locals.get("self"), "task_function", None)
                if function:
                    return function
        return None

    def message_in(self, document: bytes) -> str:
        from flyteidl.core.errors_pb2 import ErrorDocument

        return str(ErrorDocument.FromString(document).error.message)

    def error_document(self, failure: Failure, message: str) -> bytes:
        from flyteidl.core.errors_pb2 import ContainerError, ErrorDocument
        from flyteidl.core.execution_pb2 import ExecutionError

        error = ContainerError(
            code=failure.code,
            message=message,
            kind=ContainerError.RECOVERABLE if failure.recoverable else ContainerError.NON_RECOVERABLE,
            origin=ExecutionError.SYSTEM if failure.origin == "system" else ExecutionError.USER,
            worker=failure.pod,
        )
        error.timestamp.GetCurrentTime()
        return bytes(ErrorDocument(error=error).SerializeToString())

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

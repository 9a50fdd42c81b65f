"""The Workload of Flyte 2. The agent imports this module, so the SDK is imported only within methods."""

from __future__ import annotations

import contextlib
import importlib
import os
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from ...protocol.failure import Failure
from ...protocol.workload import CheckpointPrefixes, Spelling
from ..shared.result_files import FlyteWorkload
from . import filesystems
from .invocation import checkpoint_prefixes


class Flyte2(FlyteWorkload):
    rank_entry = "flytekitplugins.multigpu.adapters.flyte2.rank"
    task_server_entry = "flytekitplugins.multigpu.adapters.flyte2.task_server"
    deck_name = "report.html"
    package = "flyte"
    spelling = Spelling("memory", 'Resources(shm="auto")', "Resources(shm=...)", "TaskEnvironment(env_vars=...)")

    def names(self) -> tuple[str, str]:
        run = os.environ.get("RUN_NAME") or os.environ.get("FLYTE_INTERNAL_EXECUTION_ID", "")
        return os.environ.get("FLYTE_INTERNAL_TASK_NAME", ""), run

    def running_function(self) -> Callable[..., object] | None:
        from . import internals

        return internals.running_function()

    def local_path(self, value: object) -> str | None:
        from flyte.io import Dir, File

        return value.download_sync() if isinstance(value, File | Dir) else None

    def message_in(self, document: bytes) -> str:
        from flyteidl2.core.execution_pb2 import ErrorDocument

        return str(ErrorDocument.FromString(document).error.message)

    def error_document(self, failure: Failure, message: str) -> bytes:
        from flyteidl2.core.execution_pb2 import ContainerError, ErrorDocument, ExecutionError

        error = ContainerError(
            # A parent task gets `flyte.errors.OOMError` for this code.
            code="OOMKilled" if failure.killed_for_memory else failure.code,
            message=message,
            kind=ContainerError.RECOVERABLE if failure.recoverable else ContainerError.NON_RECOVERABLE,
            origin=ExecutionError.SYSTEM if failure.origin == "system" else ExecutionError.USER,
        )
        return bytes(ErrorDocument(error=error).SerializeToString())

    def store_settings(self) -> Hashable:
        importlib.import_module("s3fs")  # With fsspec and aiohttp, which the other stores' libraries need too.
        return filesystems.settings()

    def filesystem(self, uri: str, *, anonymous: bool) -> Any:
        return filesystems.connect(uri, anonymous=anonymous)

    def checkpoint_prefixes(self) -> CheckpointPrefixes | None:
        import flyte

        context = flyte.ctx()
        # A local run gives all of its tasks one path.
        if not context or context.mode == "local" or not (paths := context.checkpoint_paths):
            return None
        previous = (paths.prev_checkpoint_path or "").strip('" ') or None
        return (
            checkpoint_prefixes(paths.checkpoint_path, previous, context.output_path) if paths.checkpoint_path else None
        )

    def recoverable_error(self, text: str) -> Exception:
        from flyte.errors import RuntimeUserError

        return RuntimeUserError("CheckpointError", text)

    def load_checks(self, command: Sequence[str], stack: contextlib.ExitStack) -> dict[str, Callable[[], object]]:
        from . import internals

        internals.init_offline()
        config = internals.load_task(command).plugin_config
        return dict(zip(config.request().user_checks, config.health_checks, strict=True))

    def has_statsd(self) -> bool:
        return False

    def statsd(self, name: Callable[[str, str], str]) -> Any:
        raise NotImplementedError("Flyte 2 has no statsd settings")

    def reseed(self) -> None:
        """The SDK draws its names from `random`, which Python reseeds."""


WORKLOAD = Flyte2()

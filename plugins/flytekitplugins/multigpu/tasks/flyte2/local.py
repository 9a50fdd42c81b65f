"""A Flyte 2 task's local run."""

from __future__ import annotations

import asyncio
import shutil
import sys
import tempfile
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import flyte
import flyte.errors
from flyteidl2.core.execution_pb2 import ContainerError, ErrorDocument, ExecutionError

from ...adapters.flyte2 import internals
from ...adapters.flyte2.workload import Flyte2
from ...settings.job import FLYTE2_COMMAND, JobRequest
from .. import local_resolver
from ..local_job import CHECKPOINTS, LocalAgents, as_local

if TYPE_CHECKING:
    from .template import SupervisedTemplate

_POLL_INTERVAL = 0.02


async def run(task: SupervisedTemplate, /, *args: Any, **kwargs: Any) -> Any:
    """Raises the SDK's error for the verdict's kind, with the diagnosis as its message."""
    context = flyte.ctx()
    inputs = await internals.serialized_inputs(task, *args, **kwargs)
    output_prefix, previous = _next_attempt(Path(context.output_path.removeprefix("file://")))
    variables = {"RUN_NAME": context.action.run_name or "local", "ACTION_NAME": context.action.name}
    with (
        tempfile.TemporaryDirectory(prefix="flyte-multigpu-local-") as name,
        LocalJob(
            task,
            as_local(task.job),
            inputs,
            Path(name),
            output_prefix,
            raw_data=context.raw_data_path.path,
            previous=previous,
        ) as job,
    ):
        lead, *_ = [job.start(index, variables) for index in range(task.job.min_pods)]
        while (status := lead.poll()) is None:  # A thread that waited would keep Ctrl-C from ending the program.
            await asyncio.sleep(_POLL_INTERVAL)
    if (output_prefix / Flyte2.deck_name).exists():
        report = Path(shutil.copy(output_prefix / Flyte2.deck_name, output_prefix.parent))
        print(f"[multigpu] The report of {task.name}: {report.absolute().as_uri()}", file=sys.stderr)
    return await internals.returned_value(task, _outputs(output_prefix, status))


class LocalJob(LocalAgents):
    def __init__(
        self,
        task: SupervisedTemplate,
        job: JobRequest,
        inputs: bytes,
        directory: Path,
        output_prefix: Path,
        *,
        raw_data: str,
        previous: Path | None = None,
        log: IO[str] | None = None,
    ) -> None:
        """`previous` is the output prefix of the attempt that this one retries."""
        (directory / "inputs.pb").write_bytes(inputs)
        command = [
            *job.launcher_command(),
            *(FLYTE2_COMMAND, "--inputs", str(directory / "inputs.pb"), "--outputs-path", str(output_prefix)),
            *("--version", "local", "--raw-data-path", raw_data, "--run-base-dir", str(output_prefix)),
            *("--checkpoint-path", str(output_prefix / CHECKPOINTS)),
            *(("--prev-checkpoint", str(previous / CHECKPOINTS)) if previous else ()),
            *("--resolver", local_resolver.RESOLVER_CLASS, str(directory / "task")),
        ]
        variables = {"RUN_NAME": "local", "ACTION_NAME": "a0", "_U_ORG_NAME": "local"}
        variables |= internals.variables_of_init() | (task.env_vars or {})
        super().__init__(task, task.func, job, command, variables, directory, output_prefix, log=log)


def _next_attempt(action: Path) -> tuple[Path, Path | None]:
    """A local retry keeps its action's folder. Here each try gets its own, and resumes from a failed one before it."""
    action = action.absolute()
    number = 1 + len(list(action.glob("attempt-*")))
    current, previous = action / f"attempt-{number}", action / f"attempt-{number - 1}"
    current.mkdir(parents=True)
    return current, previous if (previous / "error.pb").exists() else None


def _outputs(output_prefix: Path, lead_status: int) -> bytes:
    if (output_prefix / "error.pb").exists():
        error = ErrorDocument.FromString((output_prefix / "error.pb").read_bytes()).error
        if error.kind == ContainerError.NON_RECOVERABLE:
            raise flyte.errors.NonRecoverableError(error.message, error.code)
        kind = (
            flyte.errors.RuntimeSystemError if error.origin == ExecutionError.SYSTEM else flyte.errors.RuntimeUserError
        )
        raise kind(error.code, error.message)
    if not (output_prefix / "outputs.pb").exists():
        message = f"The agent ended with status {lead_status} and left no verdict. Its log is above."
        raise flyte.errors.RuntimeSystemError("NoVerdict", message)
    return (output_prefix / "outputs.pb").read_bytes()

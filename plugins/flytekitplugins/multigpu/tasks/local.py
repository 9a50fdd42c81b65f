"""A flytekit task's local run."""

from __future__ import annotations

import contextlib
import sys
import tempfile
from pathlib import Path
from typing import IO, Any

from flyteidl.core import errors_pb2, literals_pb2
from flytekit import FlyteContext, PythonFunctionTask
from flytekit.core.base_task import IgnoreOutputs
from flytekit.core.type_engine import TypeEngine
from flytekit.models.literals import LiteralMap

from ..protocol import wire
from ..protocol.messages import Verdict
from ..rank import local_exception
from ..settings.job import JobRequest
from . import callers_copy, local_resolver
from .local_job import CHECKPOINTS, JobFailed, LocalAgents, as_local


def to_literals(task: PythonFunctionTask[Any], ctx: FlyteContext, values: dict[str, Any]) -> LiteralMap:
    return TypeEngine.dict_to_literal_map(ctx, values, task.python_interface.inputs)


def to_values(task: PythonFunctionTask[Any], ctx: FlyteContext, outputs: LiteralMap) -> Any:
    types = task.python_interface.outputs
    values = TypeEngine.literal_map_to_kwargs(ctx, outputs, types) if types else {}
    ordered = tuple(values[name] for name in types)
    return ordered if len(ordered) > 1 else next(iter(ordered), None)


def run(
    task: PythonFunctionTask[Any], job: JobRequest, launcher: list[str], ctx: FlyteContext, inputs: LiteralMap
) -> LiteralMap:
    """Raises what the task raised, caused by a JobFailed with the diagnosis; or else the JobFailed itself."""
    output_prefix = Path(ctx.file_access.get_random_local_directory())
    asks_for_fork = job.launcher == "single" or job.start_method == "fork"
    fork = asks_for_fork and callers_copy.is_possible()
    with tempfile.TemporaryDirectory(prefix="flyte-multigpu-local-") as name:
        directory = Path(name)
        with LocalJob(task, as_local(job), launcher, ctx, inputs, directory, output_prefix, fork=fork) as is_local:
            agents = [is_local.start(index) for index in range(job.min_pods)]
            lead_status = agents[0].wait()
        if (output_prefix / "deck.html").exists():
            print(f"[multigpu] The deck of {task.name}: {(output_prefix / 'deck.html').as_uri()}", file=sys.stderr)
        return _result(output_prefix, directory, lead_status)


class LocalJob(LocalAgents):
    def __init__(
        self,
        task: PythonFunctionTask[Any],
        job: JobRequest,
        launcher: list[str],
        ctx: FlyteContext,
        inputs: LiteralMap,
        directory: Path,
        output_prefix: Path,
        *,
        previous: Path | None = None,
        log: IO[str] | None = None,
        fork: bool = False,
    ) -> None:
        """`previous` is the output prefix of the attempt that this one retries."""
        (directory / "inputs.pb").write_bytes(inputs.to_flyte_idl().SerializeToString())
        command = [
            *launcher,
            *("pyflyte-execute", "--inputs", str(directory / "inputs.pb"), "--output-prefix", str(output_prefix)),
            *("--raw-output-data-prefix", ctx.file_access.raw_output_prefix),
            *("--checkpoint-path", str(output_prefix / CHECKPOINTS)),
            *(("--prev-checkpoint", str(previous / CHECKPOINTS)) if previous else ()),
            *("--resolver", local_resolver.RESOLVER, "--", str(directory / "task")),
        ]
        variables = task.environment or {}
        super().__init__(
            task, task.task_function, job, command, variables, directory, output_prefix, log=log, fork=fork
        )


def _result(output_prefix: Path, directory: Path, lead_status: int) -> LiteralMap:
    if (output_prefix / "error.pb").exists():
        error = errors_pb2.ErrorDocument.FromString((output_prefix / "error.pb").read_bytes()).error
        diagnosis = JobFailed(f"{error.code}: {error.message}", error.code)
        if original := _original_exception(output_prefix, directory):
            raise original from diagnosis
        raise diagnosis
    if (output_prefix / "outputs.pb").exists():
        outputs = literals_pb2.LiteralMap.FromString((output_prefix / "outputs.pb").read_bytes())
        result: LiteralMap = LiteralMap.from_flyte_idl(outputs)
        return result
    if lead_status == 0:
        raise IgnoreOutputs("rank 0 raised IgnoreOutputs")
    raise JobFailed(f"The agent ended with status {lead_status} and left no verdict. Its log is above.")


def _original_exception(output_prefix: Path, directory: Path) -> Exception | None:
    from ..agent import record_operations  # Not at the top: registration must work where psutil does not.

    with contextlib.suppress(OSError, wire.BadMessage):
        verdict = wire.decode_as(
            Verdict, Path(record_operations.uri(str(output_prefix), record_operations.VERDICT)).read_bytes()
        )
        return local_exception.take(directory, verdict.failure) if verdict.failure else None
    return None

"""Local runs: real agents and real ranks, with all the pods on this machine."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import IO, Any

from flyteidl.core import errors_pb2, literals_pb2
from flytekit import FlyteContext, PythonFunctionTask
from flytekit.core.base_task import IgnoreOutputs
from flytekit.core.type_engine import TypeEngine
from flytekit.models.literals import LiteralMap

from ..early_variables.core import scan
from ..protocol import wire
from ..protocol.messages import Verdict
from ..protocol.rank_messages import EXCEPTIONS_VARIABLE
from ..rank import local_exception
from ..settings.job import AGENT_COMMAND, JobRequest
from . import callers_copy, local_resolver
from .callers_copy import ForkedAgent
from .local_agent import LocalAgent

# What an agent tells its own ranks. The caller has these if it is a guarded task.
_PRIVATE_PREFIX = "_FLYTE_MULTIGPU_"
_CHECKPOINTS = "_flytecheckpoints"
_LOCAL_IDENTITY = {
    **{f"FLYTE_INTERNAL_EXECUTION_{name}": "local" for name in ("ID", "PROJECT", "DOMAIN")},
    **{f"FLYTE_INTERNAL_TASK_{name}": "local" for name in ("PROJECT", "DOMAIN", "VERSION")},
}


class JobFailed(RuntimeError):
    """A local run failed. `code` is what Flyte would show, and the message is the diagnosis."""

    def __init__(self, message: str, code: str = "") -> None:
        super().__init__(message)
        self.code = code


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


def as_local(job: JobRequest, spares: int = 0) -> JobRequest:
    """The fewest pods that the task allows, since they all share this machine."""
    layout: Any = "single" if job.min_pods + spares == 1 else "pytorch"
    return dataclasses.replace(job, layout=layout, max_pods=job.min_pods, spares=spares)


class LocalJob(contextlib.ExitStack):
    """One attempt's agents. Leaving the block stops those that still run, and waits for them."""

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
        """`directory` must be private. `previous` is the output prefix of the attempt that this one retries.

        With `fork`, the ranks are copies of this process.
        """
        super().__init__()
        self._fork = fork
        early = _early_variables(task)
        if early.in_function and job.launcher != "single" and job.start_method != "fork":
            job = dataclasses.replace(job, start_method="spawn")
        if fork:
            self.enter_context(local_resolver.held(task, directory / "task"))
        # Health checks run in processes of their own, which load the task from the file.
        with contextlib.suppress(*([ValueError] if fork and not job.user_checks else [])):
            local_resolver.save(task, directory / "task")
        (directory / "inputs.pb").write_bytes(inputs.to_flyte_idl().SerializeToString())
        self._job = job
        self._log = log
        self._command = [
            *job.agent_command()[len(AGENT_COMMAND) :],
            *launcher,
            *("pyflyte-execute", "--inputs", str(directory / "inputs.pb"), "--output-prefix", str(output_prefix)),
            *("--raw-output-data-prefix", ctx.file_access.raw_output_prefix),
            *("--checkpoint-path", str(output_prefix / _CHECKPOINTS)),
            *(("--prev-checkpoint", str(previous / _CHECKPOINTS)) if previous else ()),
            *("--resolver", local_resolver.RESOLVER, "--", str(directory / "task")),
        ]
        self._environment = {
            **_LOCAL_IDENTITY,
            "FLYTE_INTERNAL_TASK_NAME": task.name,
            "FLYTE_MULTIGPU_LOG_DIR": str(output_prefix / "logs"),
            **{name: value for name, value in os.environ.items() if not name.startswith(_PRIVATE_PREFIX)},
            **(task.environment or {}),
            **early.of_script,
            EXCEPTIONS_VARIABLE: str(directory),
        }
        self._agents: list[LocalAgent] = []

    def start(
        self, index: int, variables: dict[str, str] | None = None, gpus_of: int | None = None
    ) -> ForkedAgent | subprocess.Popen[bytes]:
        """`gpus_of` is the pod for which a spare steps in."""
        environment = {**self._environment, **(variables or {})}
        environment.update(_own_gpus(self._job, index if gpus_of is None else gpus_of, environment))
        agent = LocalAgent([f"--local-index={index}", *self._command], environment, self._log, fork=self._fork)
        self._agents.append(agent)
        self.callback(agent.stop)
        self.callback(self._hang_up)
        return agent.process

    def _hang_up(self) -> None:
        for agent in self._agents:
            agent.hang_up()


def _early_variables(task: PythonFunctionTask[Any]) -> scan.Findings:
    """The caller has what the task's module sets, but not what its function or its script does."""
    function = inspect.unwrap(task.task_function)
    file = Path(getattr(function, "__globals__", {}).get("__file__") or "-").absolute()
    return scan.scan(file.stem, function.__name__, [file.parent, Path.cwd()], os.environ)


def _own_gpus(job: JobRequest, index: int, environment: dict[str, str]) -> dict[str, str]:
    """Each local pod gets its share, or the ranks with the same LOCAL_RANK would all take the same GPU."""
    if "CUDA_VISIBLE_DEVICES" in environment:
        gpus = [name for name in environment["CUDA_VISIBLE_DEVICES"].split(",") if name.strip()]
    else:
        gpus = [str(number) for number, _ in enumerate(Path("/dev").glob("nvidia[0-9]*"))]
    share = len(gpus) // job.max_pods
    if job.max_pods == 1 or share == 0:
        return {}
    return {"CUDA_VISIBLE_DEVICES": ",".join(gpus[index * share : (index + 1) * share])}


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

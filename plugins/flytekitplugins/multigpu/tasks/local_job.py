"""Local runs: real agents and real ranks, with all the pods on this machine."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import os
import subprocess
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from ..early_variables.core import scan
from ..protocol.rank_messages import EXCEPTIONS_VARIABLE
from ..settings.job import AGENT_COMMAND, JobRequest
from . import local_resolver
from .callers_copy import ForkedAgent
from .local_agent import LocalAgent

# What an agent tells its own ranks. The caller has these if it is a guarded task.
_PRIVATE_PREFIX = "_FLYTE_MULTIGPU_"
CHECKPOINTS = "_flytecheckpoints"
_LOCAL_IDENTITY = {
    **{f"FLYTE_INTERNAL_EXECUTION_{name}": "local" for name in ("ID", "PROJECT", "DOMAIN")},
    **{f"FLYTE_INTERNAL_TASK_{name}": "local" for name in ("PROJECT", "DOMAIN", "VERSION")},
}


class JobFailed(RuntimeError):
    """A local run failed. `code` is what Flyte would show, and the message is the diagnosis."""

    def __init__(self, message: str, code: str = "") -> None:
        super().__init__(message)
        self.code = code


def as_local(job: JobRequest, spares: int = 0) -> JobRequest:
    """The fewest pods that the task allows, since they all share this machine."""
    layout: Any = "single" if job.min_pods + spares == 1 else "pytorch"
    return dataclasses.replace(job, layout=layout, max_pods=job.min_pods, spares=spares)


class LocalAgents(contextlib.ExitStack):
    """One attempt's agents. Leaving the block stops those that still run, and waits for them."""

    def __init__(
        self,
        task: Any,
        function: Callable[..., Any],
        job: JobRequest,
        command: Sequence[str],
        variables: Mapping[str, str],
        directory: Path,
        output_prefix: Path,
        *,
        log: IO[str] | None = None,
        fork: bool = False,
    ) -> None:
        """`command` follows the agent's flags, and has `local_resolver` load the task from `directory / "task"`.

        `directory` must be private. With `fork`, the ranks are copies of this process.
        """
        super().__init__()
        self._fork = fork
        early = _early_variables(function)
        if early.in_function and job.launcher != "single" and job.start_method != "fork":
            job = dataclasses.replace(job, start_method="spawn")
        if fork:
            self.enter_context(local_resolver.held(task, directory / "task"))
        # Health checks run in processes of their own, which load the task from the file.
        with contextlib.suppress(*([ValueError] if fork and not job.user_checks else [])):
            local_resolver.save(task, function, directory / "task")
        self._job = job
        self._log = log
        self._command = [*job.agent_command()[len(AGENT_COMMAND) :], *command]
        self._environment = {
            **_LOCAL_IDENTITY,
            "FLYTE_INTERNAL_TASK_NAME": task.name,
            "FLYTE_MULTIGPU_LOG_DIR": str(output_prefix / "logs"),
            **{name: value for name, value in os.environ.items() if not name.startswith(_PRIVATE_PREFIX)},
            **variables,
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


def _early_variables(function: Callable[..., Any]) -> scan.Findings:
    """The caller has what the task's module sets, but not what its function or its script does."""
    function = inspect.unwrap(function)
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

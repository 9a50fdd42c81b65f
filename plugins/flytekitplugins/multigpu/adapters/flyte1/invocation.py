"""The command after the agent's flags: `[pyflyte-fast-execute … --] [horovodrun …] pyflyte-execute …`."""

from __future__ import annotations

import os
from collections.abc import Sequence

from ...agent.invocation import Invocation
from ...bundle import FastExecute
from ...protocol.workload import CheckpointPrefixes
from ...settings.job import EXECUTE_COMMANDS
from ...settings.platform import RESUME_FROM
from ...settings.values import variable
from ..shared.words import after, option
from .task_use import task_use

_RUNTIME_PACKAGES = "_F_RUNTIME_PACKAGES"
_FAIL_ON_ERROR = "FLYTE_FAIL_ON_ERROR"


def parse(command: Sequence[str]) -> Invocation:
    """Raises ValueError."""
    fast_execute, rest = FastExecute.split(list(command))
    start = next((at for at, word in enumerate(rest) if os.path.basename(word) in EXECUTE_COMMANDS), None)
    if start is None:
        raise ValueError(f"the command after `--` must run {' or '.join(EXECUTE_COMMANDS)}")
    task_command = fast_execute.command(rest[start:]) if fast_execute else rest[start:]
    outputs, checkpoints = option(task_command, "--output-prefix"), option(task_command, "--checkpoint-path")
    if outputs is None:
        raise ValueError("the task's command has no --output-prefix")
    previous = option(task_command, "--prev-checkpoint")
    module, function = after(task_command, "task-module"), after(task_command, "task-name")
    name = ".".join(filter(None, [module, function]))
    return Invocation(
        tuple(task_command),
        outputs,
        launcher_command=tuple(rest[:start]),
        fast_execute=fast_execute,
        raw_output_prefix=option(task_command, "--raw-output-data-prefix"),
        checkpoints=checkpoint_prefixes(checkpoints, previous, outputs, name) if checkpoints else None,
        task_module=module,
        task_function=function,
        runtime_packages=tuple(os.environ.get(_RUNTIME_PACKAGES, "").split()),
        fails_on_error=os.environ.get(_FAIL_ON_ERROR, "").lower() in ("true", "t", "1"),
        agent_only_variables=(_RUNTIME_PACKAGES, _FAIL_ON_ERROR),
    )


def checkpoint_prefixes(current: str, previous: str | None, outputs: str, task: str = "") -> CheckpointPrefixes:
    use, resume_from = task_use(os.environ, outputs, task), variable(os.environ, RESUME_FROM)
    return CheckpointPrefixes(current, previous, outputs, map_item(), use, resume_from)


def is_mapped(task_command: Sequence[str]) -> bool:
    return os.path.basename(task_command[0]) == "pyflyte-map-execute"


def map_item() -> str:
    """The index by which `pyflyte-map-execute` picks its input. Empty in any other task."""
    index = os.environ.get(os.environ.get("BATCH_JOB_ARRAY_INDEX_VAR_NAME", ""), "")
    offset = os.environ.get("BATCH_JOB_ARRAY_INDEX_OFFSET", "")
    return "+".join(filter(None, [offset, index]))

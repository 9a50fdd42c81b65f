"""The command after the agent's flags: `[horovodrun …] a0 …`."""

from __future__ import annotations

import os
from collections.abc import Sequence

from ...agent.invocation import Invocation
from ...bundle import FastExecute
from ...protocol.workload import CheckpointPrefixes, TaskUse
from ...settings.job import FLYTE2_COMMAND
from ...settings.platform import RESUME_FROM
from ...settings.values import variable
from ..shared.words import after, option


def parse(command: Sequence[str]) -> Invocation:
    """Raises ValueError."""
    start = [os.path.basename(word) for word in command].index(FLYTE2_COMMAND)
    task_command = list(command[start:])
    outputs, checkpoints = option(task_command, "--outputs-path"), option(task_command, "--checkpoint-path")
    if outputs is None:
        raise ValueError("the task's command has no --outputs-path")
    code = option(task_command, "--tgz") or option(task_command, "--pkl")
    previous = option(task_command, "--prev-checkpoint")
    loader = task_command[task_command.index("--resolver") + 2 :] if "--resolver" in task_command else []
    module, function = (loader[1], loader[3]) if loader[:4:2] == ["mod", "instance"] and loader[3:] else (None, None)
    return Invocation(
        tuple(task_command),
        outputs,
        launcher_command=tuple(command[:start]),
        fast_execute=FastExecute(code, after(task_command, "--dest")) if code else None,
        raw_output_prefix=option(task_command, "--raw-data-path"),
        checkpoints=checkpoint_prefixes(checkpoints, previous, outputs, function or "") if checkpoints else None,
        task_module=module,
        task_function=function,
        retries_in_attempt=True,
    )


def checkpoint_prefixes(current: str, previous: str | None, outputs: str, task: str = "") -> CheckpointPrefixes:
    """An action's name is a digest of its code and inputs, so it does not show which call of another run this is."""
    use = TaskUse(os.environ.get("FLYTE_INTERNAL_TASK_NAME") or task)
    return CheckpointPrefixes(current, previous, outputs, use=use, resume_from=variable(os.environ, RESUME_FROM))

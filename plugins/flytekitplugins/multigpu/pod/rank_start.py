"""Starts one rank's process, with the log and the standard input that its kind of job calls for."""

from __future__ import annotations

from collections.abc import Mapping

from .context import Pod
from .logs import ProcessLog
from .spawner import Worker

_RANK_ENTRY = "flytekitplugins.multigpu.rank.entry"


async def start_rank(pod: Pod, number: int, environment: Mapping[str, str]) -> Worker:
    """`environment` adds to what the pod gives every process that runs the task's code."""
    is_alone = pod.settings.job.launcher == "single"
    output = ProcessLog(f"rank {number}", pod.log_directory / f"rank-{number}.log", verbatim=is_alone)
    return await pod.spawner.start(
        _RANK_ENTRY,
        f"rank-{number}",
        output,
        {**pod.code_environment, **environment},
        fresh=pod.code_needs_fresh_process,
    )

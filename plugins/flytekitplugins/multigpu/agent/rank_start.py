"""Starts one rank's process, with the log and the standard input that its kind of job calls for."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import Collection, Mapping

from ..protocol.workload import workload
from ..system import caller
from ..system.fork_server import LoadTask
from ..system.logs import ProcessLog, log
from ..system.spawner import ChildProcess
from .context import Pod


async def start_rank(pod: Pod, number: int, environment: Mapping[str, str]) -> ChildProcess:
    """`environment` adds to what the pod gives every process that runs the task's code."""
    is_fresh = pod.code_needs_fresh_process or pod.spawner.lacks_early_variables or pod.spawner.has_unseen_script
    local_rank = int(environment.get("HOROVOD_LOCAL_RANK") or environment.get("LOCAL_RANK") or -1)
    cpus = pod.rank_cpus.get(local_rank)
    if cpus and "OMP_NUM_THREADS" not in pod.spawner.environment:
        is_fresh = True  # A fork would keep the fork server's count of threads, which is for all of the pod's CPUs.
    if pod.settings.start_method == "fork" and local_rank == 0 and pod.settings.job.ranks_per_pod != 1:
        await _import_once(pod, tuple(environment), fresh=is_fresh)
    pod.spawner.rank_variables.update(pod.code_environment, environment)
    is_alone = pod.settings.job.launcher == "single"
    output = ProcessLog(f"rank {number}", pod.log_directory / f"rank-{number}.log", verbatim=is_alone)
    rank = await pod.spawner.start(
        workload().rank_entry,
        f"rank-{number}",
        output,
        {**pod.code_environment, **environment},
        fresh=is_fresh,
        stdin=caller.descriptor(caller.STDIN_VARIABLE) or (0 if is_alone else None),
        server=pod.spawner.task_server,
        warm=True,
    )
    if cpus:
        _bind(rank.process.pid, cpus, number)
    return rank


def _bind(pid: int, cpus: Collection[int], number: int) -> None:
    """The rank runs none of the task's code before it has its assignment. What it starts from now on inherits this."""
    try:
        os.sched_setaffinity(pid, cpus)
        for thread in os.listdir(f"/proc/{pid}/task"):
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), cpus)
    except OSError as error:  # Kubernetes can change a running pod's CPUs.
        log.warning(f"numa_binding leaves rank {number} unbound: {error}.")


async def _import_once(pod: Pod, rank_variables: tuple[str, ...], *, fresh: bool) -> None:
    """In each round anew, so that a restart finds nothing of the last round's in the module."""
    if pod.invocation.task_module is None or not pod.tree.adopts_orphans:
        return
    request = LoadTask(pod.invocation.task_command, rank_variables)
    try:
        obstacle = await asyncio.wait_for(
            pod.spawner.start_task_server(request, pod.code_environment, fresh=fresh), pod.settings.timeouts.startup
        )
    except asyncio.TimeoutError:  # A rank that hangs there too is diagnosed.
        pod.spawner.task_server, obstacle = None, "its import has outlasted `startup`"
    if obstacle:
        log.warning(f"Each rank imports the task's module for itself, and shares none of its objects: {obstacle}.")

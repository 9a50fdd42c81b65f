"""Finds out once for the pod which CPUs each rank is to have. A rank that cannot be bound still runs."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Sequence

from ..agent.service import Service
from ..health.agent.check_runner import Crashed, hear, supervised
from ..protocol.messages import Ready
from ..system.logs import ProcessLog, log
from . import planner


class NumaBinding(Service):
    async def pod_prepared(self, ready: Ready) -> None:
        pod, mode = self.pod, self.pod.settings.numa_binding
        if mode == "off" or not ready.slots:
            return
        try:
            process = await pod.spawner.start(planner.__name__, "numa", ProcessLog("numa", quiet=True), lasting=True)
            async with supervised(process):
                process.link.send(planner.PlanBinding(mode, ready.slots))
                plan = await hear(process, pod.settings.check_timeout)
        except (asyncio.TimeoutError, Crashed, OSError) as error:
            log.warning(f"numa_binding: no rank is bound: {str(error) or 'NVML does not answer'}.")
            return
        assert isinstance(plan, planner.BindingPlan)
        pod.rank_cpus = {local_rank: binding.cpus for local_rank, binding in enumerate(plan.bindings) if binding.cpus}
        if pod.rank_cpus:
            bound = "; ".join(f"{local_rank} on {_spans(cpus)}" for local_rank, cpus in pod.rank_cpus.items())
            log.info(f"numa_binding={mode} gives local ranks these CPUs: {bound}.")
        for obstacle in dict.fromkeys(binding.obstacle for binding in plan.bindings if binding.obstacle):
            ranks = [local_rank for local_rank, binding in enumerate(plan.bindings) if binding.obstacle == obstacle]
            log.warning(f"numa_binding leaves local rank {_spans(ranks)} unbound: {obstacle}.")


def _spans(numbers: Sequence[int]) -> str:
    """As in `0-3,8`."""
    runs = [[n for _, n in run] for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    return ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)

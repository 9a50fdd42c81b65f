"""The process that chooses each rank's CPUs. It asks NVML, which can block on a broken GPU."""

from __future__ import annotations

import os
from dataclasses import dataclass

from ..protocol import wire
from ..settings.job import NumaBinding
from ..system import child
from . import topology


@dataclass(frozen=True)
class PlanBinding(wire.Message):
    mode: NumaBinding
    ranks: int


@dataclass(frozen=True)
class Binding:
    cpus: tuple[int, ...] = ()
    obstacle: str = ""
    """Why there are none."""


@dataclass(frozen=True)
class BindingPlan(wire.Message):
    bindings: tuple[Binding, ...]
    """By local rank."""


def main(channel: child.Channel) -> None:
    channel.send(plan(channel.receive(PlanBinding)))


def plan(request: PlanBinding) -> BindingPlan:
    def bind(local_rank: int) -> Binding:
        try:
            cpus = topology.cpus_near(local_rank, _gpu_addresses(), request.mode, os.sched_getaffinity(0))
        except (topology.CannotBind, OSError) as error:
            return Binding(obstacle=str(error))
        return Binding(tuple(sorted(cpus)))

    return BindingPlan(tuple(map(bind, range(request.ranks))))


def _gpu_addresses() -> list[str]:
    import pynvml

    from ..health.checks import nvml

    try:
        gpus = nvml.in_cudas_order()
        if broken := next((gpu.error for gpu in gpus if gpu.error), None):
            raise broken
        places = [pynvml.nvmlDeviceGetPciInfo(gpu.board) for gpu in gpus]
    except nvml.NoGpus as reason:
        raise topology.CannotBind(str(reason)) from None
    except pynvml.NVMLError as error:
        raise topology.CannotBind(f"NVML says '{error}'") from None
    return [f"{place.domain:04x}:{place.bus:02x}:{place.device:02x}.0" for place in places]

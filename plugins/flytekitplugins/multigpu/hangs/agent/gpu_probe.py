"""The process that asks NVML how many GPUs are busy. NVML can block on a broken GPU, and the agent must not."""

from __future__ import annotations

import contextlib
import time
from dataclasses import dataclass

from ...protocol import wire
from ...system import child

BUSY_PERCENT = 5
_INTERVAL = 0.25


@dataclass(frozen=True)
class GpusBusy(wire.Message):
    """Asks with a count of zero; the answer holds the most that were busy at once during a short look."""

    count: int = 0
    unreadable: str = ""
    absent: str = ""
    """Why there is no GPU to look at."""


def look() -> GpusBusy:
    try:
        import pynvml

        from ...health.checks import nvml
    except ImportError as error:
        return GpusBusy(absent=str(error))
    try:
        gpus = nvml.visible()
    except nvml.UnknownOrder as reason:
        return GpusBusy(unreadable=str(reason))
    except (nvml.NoGpus, pynvml.NVMLError_DriverNotLoaded) as reason:
        return GpusBusy(absent=str(reason))
    except pynvml.NVMLError as error:
        return GpusBusy(unreadable=f"NVML says '{error}'")
    count, problem = 0, None
    for gpu in gpus:
        problem = gpu.error or problem
        try:
            count += not gpu.error and pynvml.nvmlDeviceGetUtilizationRates(gpu.handle).gpu >= BUSY_PERCENT
        except pynvml.NVMLError as error:
            problem = error
    return GpusBusy(count, f"NVML says '{problem}'" if problem else "")


def main(channel: child.Channel) -> None:
    with contextlib.suppress(OSError):
        for _ in channel:
            if (first := look()).absent:
                channel.send(first)
                return
            time.sleep(_INTERVAL)
            channel.send(max(first, look(), key=lambda answer: answer.count))

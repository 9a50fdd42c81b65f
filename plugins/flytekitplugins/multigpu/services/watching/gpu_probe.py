"""The process that asks NVML how many GPUs are busy. NVML can block on a broken GPU, and the agent must not."""

from __future__ import annotations

import contextlib
import time
from dataclasses import dataclass

from ... import child, wire

BUSY_PERCENT = 5
_INTERVAL = 0.25


@dataclass(frozen=True)
class GpusBusy(wire.Message):
    """Asks with a count of zero; the answer holds the most that were busy at once during a short look."""

    count: int = 0
    unreadable: str = ""


def main(channel: child.Channel) -> None:
    try:
        import pynvml

        from ...checks import nvml

        gpus = [gpu.handle for gpu in nvml.visible() if gpu.error is None]
    except Exception:
        return  # No driver, so no GPU.

    def look() -> GpusBusy:
        count, unreadable = 0, ""
        for gpu in gpus:
            try:
                count += pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu >= BUSY_PERCENT
            except pynvml.NVMLError as error:
                unreadable = str(error)
        return GpusBusy(count, unreadable)

    with contextlib.suppress(OSError):
        for _ in channel:
            first = look()
            time.sleep(_INTERVAL)
            channel.send(max(first, look(), key=lambda answer: answer.count))

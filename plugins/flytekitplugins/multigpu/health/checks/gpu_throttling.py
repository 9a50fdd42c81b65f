"""No GPU is held back by heat or by its power supply. A power cap is a setting, and no fault."""

from __future__ import annotations

import pynvml

from ..core.messages import Finding
from . import nvml
from .base import Context, passed, warned


def check(context: Context) -> Finding:
    return nvml.each(_look)


def _look(gpu: nvml.Gpu) -> Finding:
    try:
        reasons = pynvml.nvmlDeviceGetCurrentClocksEventReasons(gpu.board)
    except pynvml.NVMLError_FunctionNotFound:  # Drivers before 535.
        reasons = pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(gpu.board)
    causes = {
        "heat": pynvml.nvmlClocksEventReasonSwThermalSlowdown | pynvml.nvmlClocksEventReasonHwThermalSlowdown,
        "its power brake": pynvml.nvmlClocksEventReasonHwPowerBrakeSlowdown,
        "its hardware": pynvml.nvmlClocksEventReasonHwSlowdown,
    }
    if cause := next((name for name, bits in causes.items() if reasons & bits), None):
        return warned(f"{gpu} is slowed down by {cause}", "have the node's cooling and power checked.")
    return passed("not throttled")

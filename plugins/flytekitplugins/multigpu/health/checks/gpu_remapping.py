"""No bad memory is still in use: rows are remapped since Ampere, and pages retired before it."""

from __future__ import annotations

import pynvml

from ..core.messages import Finding
from . import nvml
from .base import REPLACE_NODE, Context, failed, passed


def check(context: Context) -> Finding:
    def look(gpu: nvml.Gpu) -> Finding:
        try:
            _, _, pending, has_failed = pynvml.nvmlDeviceGetRemappedRows(gpu.board)
        except (pynvml.NVMLError_NotSupported, pynvml.NVMLError_FunctionNotFound):
            pending, has_failed = pynvml.nvmlDeviceGetRetiredPagesPendingStatus(gpu.board), False
        running = context.occasion == "run"
        if has_failed:
            return failed(f"{gpu} could not remap a bad row of its memory", REPLACE_NODE, only_warn=running)
        if pending:
            return failed(f"{gpu} has bad memory that stays in use until a reset", "have it reset.", only_warn=running)
        return passed("nothing is pending")

    return nvml.each(look)

"""No memory error has gone uncorrected. Old ones earn a warning, and new ones fail the pod."""

from __future__ import annotations

from dataclasses import replace

import pynvml

from ..core.messages import Finding
from . import nvml
from .base import REPLACE_NODE, Context, failed, passed, warned


def check(context: Context) -> Finding:
    def look(gpu: nvml.Gpu) -> Finding:
        count = pynvml.nvmlDeviceGetTotalEccErrors(
            gpu.board, pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC
        )
        new = count - context.first_seen.get("gpu-ecc", {}).get(gpu.uuid, count)
        if new > 0:
            # The count is the whole board's, so under MIG the error may be a neighbour's.
            reason = f"{gpu} has new uncorrected ECC errors ({new:.0f} since the job began)"
            return failed(reason, REPLACE_NODE, only_warn=gpu.is_mig)
        finding = passed("no uncorrected errors")
        if count:
            finding = warned(f"{gpu} has had uncorrected ECC errors ({count} since its last reset)", "have it reset.")
        return replace(finding, observed={gpu.uuid: count})

    return nvml.each(look)

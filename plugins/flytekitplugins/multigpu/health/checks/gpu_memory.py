"""No memory is left over from other processes. After a round, this waits until the ranks' memory has drained."""

from __future__ import annotations

import time
from dataclasses import replace

import pynvml

from ..core.messages import Finding
from . import nvml
from .base import MIB, Context, failed, passed, size

_HARMLESS = 512 * MIB
_POLL_INTERVAL = 0.05


def check(context: Context) -> Finding:
    deadline = time.monotonic() + context.settle_timeout

    def look(gpu: nvml.Gpu) -> Finding:
        before = context.first_seen.get("gpu-memory", {}).get(gpu.uuid, 0)
        is_the_kernels = _is_numa_node(gpu)
        while True:
            used, total = _memory(gpu)
            left_over = used - before > _HARMLESS
            # GPUs can be shared on purpose, so only a hog is a fault.
            crippling = left_over and used > total / 2 and not context.tolerant and not is_the_kernels
            worth_waiting = left_over if context.occasion == "round-end" else crippling
            if not worth_waiting or time.monotonic() >= deadline:
                break
            time.sleep(_POLL_INTERVAL)
        finding = passed("nothing is left over")
        if left_over:
            reason = f"{gpu} has {size(used)} of {size(total)} in use, and no rank is running"
            remedy = "find the process with nvidia-smi on the node."
            if is_the_kernels:
                remedy = "probably nothing, since the kernel lends this GPU's memory out, and takes it back on demand."
            finding = failed(reason, remedy, only_warn=not crippling)
        return replace(finding, observed={gpu.uuid: used})

    return nvml.each(look)


def _is_numa_node(gpu: nvml.Gpu) -> bool:
    """As on GH200 and GB200, where the kernel owns the GPU's memory, and may keep or borrow it."""
    try:
        return bool(pynvml.nvmlDeviceGetNumaNodeId(gpu.board) >= 0)
    except pynvml.NVMLError:
        return False


def _memory(gpu: nvml.Gpu) -> tuple[int, int]:
    try:
        # The first version counts what the driver reserves for itself as used.
        memory = pynvml.nvmlDeviceGetMemoryInfo(gpu.handle, pynvml.nvmlMemory_v2)
    except pynvml.NVMLError_FunctionNotFound:
        memory = pynvml.nvmlDeviceGetMemoryInfo(gpu.handle)
    return memory.used, memory.total

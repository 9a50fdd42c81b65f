"""There is a GPU for each rank."""

from __future__ import annotations

import pynvml

from ..core.messages import Finding
from . import nvml
from .base import Context, failed, passed, skipped


def check(context: Context) -> Finding:
    try:
        count = sum(gpu.error is None for gpu in nvml.visible())
    except (nvml.NoGpus, pynvml.NVMLError) as reason:
        return skipped(str(reason))
    if count < context.ranks:
        return failed(
            f"{context.ranks} ranks need a GPU each, and the pod sees {count}",
            'make the GPU limit equal `nproc_per_node`, or set nproc_per_node="auto".',
            only_warn=context.tolerant,
        )
    return passed(f"{count} visible")

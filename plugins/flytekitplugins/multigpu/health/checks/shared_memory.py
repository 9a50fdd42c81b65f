"""There is shared memory for DataLoader workers and NCCL. A task may need none, so this never fails."""

from __future__ import annotations

import os
import shutil

from ...protocol.workload import workload
from ..core.messages import Finding
from .base import MIB, Context, passed, size, skipped, warned

DIRECTORY = "/dev/shm"
_ENOUGH = 256 * MIB


def check(context: Context) -> Finding:
    if not os.path.isdir(DIRECTORY):
        return skipped(f"there is no {DIRECTORY}")
    free = shutil.disk_usage(DIRECTORY).free
    if free < _ENOUGH:
        return warned(
            f"only {size(free)} of shared memory is free in {DIRECTORY}, and DataLoader workers and NCCL may need more",
            f"set `{workload().spelling.shared_memory_on}`, or give it a larger size.",
        )
    return passed(f"{size(free)} free")

"""What to do about a lack of memory, with this pod's figures."""

from __future__ import annotations

import contextlib
import shutil

from ..protocol.workload import workload
from . import memory

SHARED = "/dev/shm"


def in_units(size: float) -> str:
    unit, name = next(
        each for each in ((2**30, "GiB"), (2**20, "MiB"), (2**10, "KiB")) if size >= each[0] or each[0] == 2**10
    )
    return f"{size / unit:.1f} {name}"


def for_host_memory() -> str:
    used, limit = memory.usage()
    if limit:
        figures = f"The pod's memory limit is {in_units(limit)}, and {in_units(used)} is in use now."
    else:
        import psutil  # Not at the top: `explain` must work where psutil does not.

        node = psutil.virtual_memory()
        used = memory.in_use() or node.total - node.available
        figures = (
            f"The pod has no memory limit, and {in_units(used)} of the node's {in_units(node.total)} is in use now."
        )
    return (
        f"raise the task's `{workload().spelling.memory}`, or use fewer workers and hold less data in each. {figures}"
    )


def for_a_kill(oom_kills_before: int | None = None) -> str:
    if oom_kills_before is not None and memory.has_killed_since(oom_kills_before):
        return f"the pod ran out of memory, so {for_host_memory()}"
    return f"this is most often the kernel's answer when it is out of memory. If so, {for_host_memory()}"


def for_shared_memory() -> str:
    setting = workload().spelling.shared_memory_size
    remedy = f"raise `{setting}`, or use fewer DataLoader workers or a lower `prefetch_factor`."
    with contextlib.suppress(OSError):
        space = shutil.disk_usage(SHARED)
        remedy += f" {SHARED} holds {in_units(space.total)}, and {in_units(space.used)} is in use now."
    return remedy


def for_a_bus_error() -> str:
    return f"this is most often a full {SHARED}. If so, {for_shared_memory()}"

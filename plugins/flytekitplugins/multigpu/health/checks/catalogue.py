"""Which checks there are, when each runs, and what it means if one hangs or crashes."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from ..core.messages import ALL_REDUCE, REACHABILITY, Status, is_skipped


@dataclass(frozen=True)
class Check:
    name: str
    kind: Literal["built-in", "user", "platform"] = "built-in"
    if_hung: Status = "fail"
    if_crashed: Status = "fail"

    @property
    def if_not_loaded(self) -> Status:
        """Somebody who named a check relies on it."""
        return "warn" if self.kind == "built-in" else "fail"


def _gpu(name: str) -> Check:
    # A driver that does not answer is how a wedged GPU shows. A crash of NVML proves nothing.
    return Check(name, if_crashed="warn")


def _host(name: str) -> Check:
    return Check(name, if_hung="warn", if_crashed="warn")


GPU_PRESENT, GPU_MEMORY = _gpu("gpu-present"), _gpu("gpu-memory")
GPU_STATE = (GPU_PRESENT, *map(_gpu, ("gpu-recovery", "gpu-ecc", "gpu-remapping", "gpu-throttling", "nvlink")))
NVML = (*GPU_STATE, _gpu("gpu-count"), GPU_MEMORY)
MATMUL, HOROVOD = Check("matmul"), Check("horovod", if_hung="warn")
INFINIBAND, DISK, SHARED_MEMORY, BLOB_STORE = map(_host, ("infiniband", "disk", "shared-memory", "blob-store"))
XID = "xid"

BUILT_IN = (*NVML, MATMUL, INFINIBAND, DISK, SHARED_MEMORY, BLOB_STORE, HOROVOD)
DURING_THE_RUN = (*GPU_STATE, INFINIBAND, DISK)
# Memory first: it waits for the ranks' contexts to go.
AT_ROUND_END = (GPU_MEMORY, *GPU_STATE)


def custom(user: Iterable[str], platform: Iterable[str]) -> list[Check]:
    return [*(Check(name, "user") for name in user), *(Check(path, "platform") for path in platform)]


def stages(checks: Sequence[Check]) -> list[list[list[Check]]]:
    """Stages follow each other. A stage's lanes run side by side, each in one process, and a lane's checks in turn.

    Whatever may take a GPU's memory comes after the check for leftover memory.
    """
    on_gpus = [check for check in checks if check in (*NVML, MATMUL)]
    on_host = [check for check in checks if check.kind == "built-in" and check not in on_gpus]
    return [list(filter(None, [on_gpus, on_host])), [[check] for check in checks if check.kind != "built-in"]]


def unknown_skips(patterns: Iterable[str], others: Iterable[Check]) -> list[str]:
    """A complaint about each pattern that matches no check."""
    names = [*(check.name for check in (*BUILT_IN, *others)), XID, REACHABILITY, ALL_REDUCE]
    return [
        f"{pattern!r} is not a health check. Did you mean {difflib.get_close_matches(pattern, names, 1, 0)[0]!r}?"
        for pattern in patterns
        if not any(is_skipped(name, [pattern]) for name in names)
    ]

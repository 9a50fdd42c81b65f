"""Which checks there are, when each runs, and what it means if one hangs or crashes."""

from __future__ import annotations

import difflib
import importlib.util
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from ..core.messages import ALL_REDUCE, REACHABILITY, Status, is_skipped
from .base import Occasion

Resource = Literal["nvml", "cuda", "host"]


@dataclass(frozen=True)
class CheckSpec:
    name: str
    kind: Literal["built-in", "user", "platform"] = "built-in"
    if_hung: Status = "fail"
    if_crashed: Status = "fail"
    module: str = ""
    """Holds a built-in check's `check(context)`."""
    uses: Resource = "host"
    repeats: tuple[Occasion, ...] = ()

    @property
    def if_not_loaded(self) -> Status:
        """Somebody who named a check relies on it."""
        return "warn" if self.kind == "built-in" else "fail"


def _built_in(
    name: str, module: str, uses: Resource, *repeats: Occasion, if_hung: Status = "warn", if_crashed: Status = "warn"
) -> CheckSpec:
    """`module` is in this package. Only the check's own process imports it, since it may need pynvml or torch."""
    if importlib.util.find_spec(f".{module}", __package__) is None:
        raise ImportError(f"the health check {name} has no module {module}")
    return CheckSpec(name, "built-in", if_hung, if_crashed, f"{__package__}.{module}", uses, repeats)


def _nvml(name: str, module: str, *repeats: Occasion) -> CheckSpec:
    # A driver that does not answer is how a wedged GPU shows. A crash of NVML proves nothing.
    return _built_in(name, module, "nvml", *repeats, if_hung="fail")


_ALWAYS: tuple[Occasion, ...] = ("run", "round-end", "again")

# Each runs at the start, in this order.
BUILT_IN = (
    GPU_PRESENT := _nvml("gpu-present", "gpu_present", *_ALWAYS),
    _nvml("gpu-recovery", "gpu_recovery", *_ALWAYS),
    _nvml("gpu-ecc", "gpu_ecc", *_ALWAYS),
    _nvml("gpu-remapping", "gpu_remapping", *_ALWAYS),
    _nvml("gpu-throttling", "gpu_throttling", *_ALWAYS),
    _nvml("nvlink", "nvlink", *_ALWAYS),
    _nvml("gpu-count", "gpu_count"),
    GPU_MEMORY := _nvml("gpu-memory", "gpu_memory", "round-end"),
    MATMUL := _built_in("matmul", "matmul", "cuda", "again", if_hung="fail", if_crashed="fail"),
    GPU_COPY := _built_in("gpu-copy", "gpu_copy", "cuda", "again", if_hung="fail"),
    TRITON := _built_in("triton", "triton", "cuda"),
    INFINIBAND := _built_in("infiniband", "infiniband", "host", "run", "again"),
    NCCL_NETWORK := _built_in("nccl-network", "nccl_network", "host"),
    _built_in("disk", "disk", "host", "run", "again"),
    _built_in("shared-memory", "shared_memory", "host"),
    BLOB_STORE := _built_in("blob-store", "blob_store", "host"),
    HOROVOD := _built_in("horovod", "horovod", "host", if_crashed="fail"),
)
XID = "xid"

BY_NAME = {check.name: check for check in BUILT_IN}
NVML = tuple(check for check in BUILT_IN if check.uses == "nvml")
DURING_THE_RUN = tuple(check for check in BUILT_IN if "run" in check.repeats)
# Memory first: it waits for the ranks' contexts to go.
AT_ROUND_END = tuple(dict.fromkeys([GPU_MEMORY, *(check for check in BUILT_IN if "round-end" in check.repeats)]))


def after_a_failure(*, thorough: bool) -> list[CheckSpec]:
    """The GPUs' state was read when the round ended, so only a thorough check reads it again."""
    return [check for check in BUILT_IN if "again" in check.repeats and (thorough or check.uses == "host")]


def for_job(launcher: str, pods: int) -> list[CheckSpec]:
    """Leaves out the checks of what such a job does not use."""
    unused = {"single": [MATMUL, GPU_COPY, TRITON, HOROVOD], "torch": [HOROVOD]}.get(launcher, [])
    return [check for check in BUILT_IN if check not in unused and (pods > 1 or check != NCCL_NETWORK)]


def custom(user: Iterable[str], platform: Iterable[str]) -> list[CheckSpec]:
    return [*(CheckSpec(name, "user") for name in user), *(CheckSpec(path, "platform") for path in platform)]


def stages(checks: Sequence[CheckSpec]) -> list[list[list[CheckSpec]]]:
    """Stages follow each other. A stage's lanes run side by side, each in one process, and a lane's checks in turn.

    Whatever may take a GPU's memory comes after the check for leftover memory.
    """
    on_gpus = [check for check in checks if check.uses != "host"]
    on_host = [check for check in checks if check.kind == "built-in" and check not in on_gpus]
    return [list(filter(None, [on_gpus, on_host])), [[check] for check in checks if check.kind != "built-in"]]


def unknown_skips(patterns: Iterable[str], others: Iterable[CheckSpec]) -> list[str]:
    """A complaint about each pattern that matches no check."""
    names = [*(check.name for check in (*BUILT_IN, *others)), XID, REACHABILITY, ALL_REDUCE]
    return [
        f"{pattern!r} is not a health check. Did you mean {difflib.get_close_matches(pattern, names, 1, 0)[0]!r}?"
        for pattern in patterns
        if not any(is_skipped(name, [pattern]) for name in names)
    ]

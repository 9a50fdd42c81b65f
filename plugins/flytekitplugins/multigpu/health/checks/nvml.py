"""The GPUs that the ranks will see, as NVML knows them."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pynvml

from ..core.messages import Finding
from .base import REPLACE_NODE, failed, skipped, warned, worst

_BROKEN = (
    pynvml.NVML_ERROR_GPU_IS_LOST,
    pynvml.NVML_ERROR_RESET_REQUIRED,
    pynvml.NVML_ERROR_IRQ_ISSUE,
    pynvml.NVML_ERROR_INSUFFICIENT_POWER,
)
# What a healthy GPU, an older driver or a container without the privilege answers.
_ABSENT = (
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_NO_PERMISSION,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    pynvml.NVML_ERROR_NOT_FOUND,
    pynvml.NVML_ERROR_INVALID_ARGUMENT,
    pynvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH,
)
_SET_THE_ORDER = "CUDA and NVML number unlike GPUs differently. Set CUDA_DEVICE_ORDER=PCI_BUS_ID, or use UUIDs"


class NoGpus(Exception):
    """Says why there is nothing to look at."""


class NoDriver(NoGpus):
    pass


class UnknownOrder(NoGpus):
    """There are GPUs, but not which of them the ranks will see."""


@dataclass(frozen=True)
class Gpu:
    index: int
    uuid: str = ""
    model: str = ""
    board: Any = None
    """The physical device."""
    handle: Any = None
    """The same, or a MIG instance on it."""
    board_uuid: str = ""
    error: Any = None
    """Why NVML cannot open it."""

    @property
    def is_mig(self) -> bool:
        return self.uuid != self.board_uuid

    def __str__(self) -> str:
        return f"GPU {self.index}" + (f" ({self.uuid})" if self.uuid else "")


@functools.cache
def visible() -> list[Gpu]:
    """Raises NoGpus, and NVMLError if the driver does not work."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError_LibraryNotFound:
        raise NoDriver("there is no NVIDIA driver") from None
    gpus = [gpu for index in range(pynvml.nvmlDeviceGetCount()) for gpu in _open(index)]
    wanted = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen := gpus if wanted is None else _select(gpus, wanted):
        return chosen
    raise NoGpus("no GPU is visible")


def in_cudas_order() -> list[Gpu]:
    """The first is `cuda:0`. Raises as `visible` does."""
    gpus = visible()
    if _order_differs(gpus) and not os.environ.get("CUDA_VISIBLE_DEVICES", "").strip().startswith(("GPU-", "MIG-")):
        raise UnknownOrder(_SET_THE_ORDER)
    return gpus


def each(look: Callable[[Gpu], Finding]) -> Finding:
    """Devices that cannot be opened are left to the check `gpu-present`."""
    try:
        gpus = [gpu for gpu in visible() if gpu.error is None]
    except (NoGpus, pynvml.NVMLError) as error:
        return skipped(str(error))
    findings = []
    for gpu in gpus:
        try:
            findings.append(look(gpu))
        except pynvml.NVMLError as error:
            findings.append(judge(gpu, error))
    return worst(findings or [skipped("no GPU can be opened")])


def judge(gpu: Gpu, error: Any) -> Finding:
    if error.value in _BROKEN:
        return failed(f"{gpu}: NVML says '{error}'", REPLACE_NODE)
    if error.value == pynvml.NVML_ERROR_CORRUPTED_INFOROM:
        return warned(f"{gpu} has a corrupted infoROM, which does not affect its work")
    return (skipped if error.value in _ABSENT else warned)(f"NVML says '{error}'")


def _open(index: int) -> list[Gpu]:
    try:
        board = pynvml.nvmlDeviceGetHandleByIndex(index)
        uuid, model = _text(pynvml.nvmlDeviceGetUUID(board)), _text(pynvml.nvmlDeviceGetName(board))
    except pynvml.NVMLError_NoPermission:
        return []  # Another container's, which CUDA does not count either.
    except pynvml.NVMLError as error:
        return [Gpu(index, error=error)]
    instances = [Gpu(index, name, model, board, handle, uuid) for name, handle in _mig_instances(board)]
    return instances or [Gpu(index, uuid, model, board, board, uuid)]


def _mig_instances(board: Any) -> list[tuple[str, Any]]:
    try:
        enabled = pynvml.nvmlDeviceGetMigMode(board)[0] == pynvml.NVML_DEVICE_MIG_ENABLE
        slots = pynvml.nvmlDeviceGetMaxMigDeviceCount(board) if enabled else 0
    except pynvml.NVMLError:
        return []
    instances = []
    for slot in range(slots):
        try:
            handle = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(board, slot)
            instances.append((_text(pynvml.nvmlDeviceGetUUID(handle)), handle))
        except pynvml.NVMLError:
            continue  # An empty slot, or another container's instance.
    return instances


def _order_differs(gpus: list[Gpu]) -> bool:
    return len({gpu.model for gpu in gpus if gpu.model}) > 1 and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID"


def _select(gpus: list[Gpu], wanted: str) -> list[Gpu]:
    """As CUDA reads the list: numbers or prefixes of UUIDs, up to the first entry that names nothing."""
    entries = [entry.strip() for entry in wanted.split(",")]
    if _order_differs(gpus) and entries[0].isdecimal() and not set(map(str, range(len(gpus)))) <= set(entries):
        raise UnknownOrder(_SET_THE_ORDER)
    chosen: dict[tuple[int, str], Gpu] = {}
    for entry in entries:
        if entry.isdecimal():
            matches = gpus[int(entry) : int(entry) + 1]
        elif entry.startswith(("GPU-", "MIG-")):
            matches = [gpu for gpu in gpus if gpu.uuid.startswith(entry) or gpu.board_uuid.startswith(entry)]
            # A GPU that is lost no longer tells its UUID.
            matches = matches or [gpu for gpu in gpus if gpu.error is not None]
        else:
            matches = []
        if not matches:
            break
        chosen[matches[0].index, matches[0].uuid] = matches[0]
    return list(chosen.values())


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value

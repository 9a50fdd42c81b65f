"""Data that is copied from one of the pod's GPUs to another arrives whole."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

import pynvml

from ...system import nccl_settings
from ...system.wording import describe_error
from ..core.messages import Finding
from . import nvml
from .base import MIB, REPLACE_NODE, Context, failed, passed, skipped, warned

if TYPE_CHECKING:
    import torch

_WORDS = 16 * MIB // 4
# CUDA's codes for an uncorrectable ECC error, an uncorrectable NVLink error, and a failed access to a peer's memory.
_HARDWARE_ERRORS = (214, 220, 226)
_WRONG_DATA = (
    "this is most often the node's IOMMU or PCI ACS, so have those switched off. "
    "Until then, NCCL_P2P_DISABLE=1 keeps NCCL away from direct copies."
)


def check(context: Context) -> Finding:
    settings = nccl_settings.read(os.environ)
    # Sites set these where direct copies are known to go wrong or to hang, and their jobs run well.
    if nccl_settings.is_on(settings, "NCCL_P2P_DISABLE") or settings.get("NCCL_P2P_LEVEL", "").upper() in ("0", "LOC"):
        return skipped("NCCL is set to make no direct copies")
    if context.tolerant and context.ranks == 1:
        return skipped("the task has one rank")
    try:
        if len(nvml.visible()) < 2:
            return skipped("there is one GPU")
    except nvml.UnknownOrder:
        pass
    except (nvml.NoGpus, pynvml.NVMLError) as reason:
        return skipped(str(reason))
    import torch

    count = torch.cuda.device_count()
    if count < 2 or not torch.cuda.is_available():
        return skipped("torch cannot use two GPUs")
    may_go_unused = context.tolerant or bool(settings.get("NCCL_P2P_LEVEL"))
    for number, (source, target) in enumerate(neighbours(count)):
        try:
            wrong = int((_pattern(number, source).to(target) != _pattern(number, target)).sum())
        except RuntimeError as error:
            problem = f"a copy from {source} to {target} failed: {describe_error(error).splitlines()[0]}"
            if getattr(error, "error_code", None) in _HARDWARE_ERRORS:
                return failed(problem, REPLACE_NODE, only_warn=context.tolerant)
            return warned(problem)
        if wrong:
            problem = f"a copy from {source} to {target} got {wrong} of {_WORDS} values wrong"
            return failed(problem, _WRONG_DATA, only_warn=may_go_unused)
    return passed(f"exact both ways round {count} GPUs")


def neighbours(count: int) -> list[tuple[str, str]]:
    """A ring, both ways. All pairs would pass the limit of eight peers that a GPU has without a switch."""
    pairs = ((f"cuda:{index}", f"cuda:{(index + step) % count}") for index in range(count) for step in (1, -1))
    return list(dict.fromkeys(pairs))


def _pattern(number: int, device: str) -> torch.Tensor:
    """Another for each copy, or what an earlier one left in memory could pass for a copy that never arrived."""
    import torch

    return torch.arange(number + 1, number + 1 + _WORDS, dtype=torch.int32, device=device)

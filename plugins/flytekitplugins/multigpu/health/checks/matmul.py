"""Each device multiplies matrices whose product is known exactly. Without a GPU, the CPU does a small one."""

from __future__ import annotations

import importlib.util
import time
from typing import TYPE_CHECKING

from ...system.wording import describe_error
from ..core.messages import Finding
from .base import REPLACE_NODE, Context, failed, passed, skipped, warned, worst

if TYPE_CHECKING:
    import torch

# Every partial sum is a whole number up to this, which half precision holds exactly.
_GPU_SIZE = 2048
_CPU_SIZE = 32
_REPEATS = 8
_TIMINGS = 3


def check(context: Context) -> Finding:
    if importlib.util.find_spec("torch") is None:
        return skipped("torch is not installed")
    import torch

    torch.set_num_threads(1)  # On busy cores, threads that wait for each other take a hundred times as long.
    count = torch.cuda.device_count()
    if count and not torch.cuda.is_available():
        return failed(
            f"the pod has GPUs, but CUDA {torch.version.cuda} cannot start on them",
            "check that the node's driver is new enough for this torch, and that its fabric manager runs.",
            only_warn=context.tolerant,
        )
    seconds: dict[str, float] = {}
    finding = worst(_try(device, seconds, context) for device in [f"cuda:{n}" for n in range(count)] or ["cpu"])
    if finding.status != "pass":
        return finding
    nccl = bool(count) and torch.distributed.is_available() and torch.distributed.is_nccl_available()
    return passed(f"exact on {', '.join(seconds)}", {"seconds": max(seconds.values()), "nccl": float(nccl)})


def _try(device: str, seconds: dict[str, float], context: Context) -> Finding:
    import torch

    try:
        for dtype in (torch.float32,) if device == "cpu" else (torch.float16, torch.float32):
            left, right, answer = _problem(_CPU_SIZE if device == "cpu" else _GPU_SIZE, device, dtype)
            timings = []
            for _ in range(_TIMINGS):
                began = time.perf_counter()
                wrong = int(torch.stack([(torch.mm(left, right) != answer).sum() for _ in range(_REPEATS)]).max())
                timings.append(time.perf_counter() - began)
                if wrong:
                    return failed(f"{device} got {wrong} entries of a matrix product wrong in {dtype}", REPLACE_NODE)
    except RuntimeError as error:
        reason = f"{device} cannot multiply matrices: {describe_error(error)}"
        if "out of memory" in reason or "ALLOC_FAILED" in reason:
            return warned(reason.partition("\n")[0])
        remedy = f"check that this torch supports the GPU. If it does, {REPLACE_NODE}"
        return failed(reason, remedy, only_warn=context.tolerant)
    seconds[device] = min(timings)
    return passed(device)


def _problem(size: int, device: str, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """A Hadamard matrix times itself is `size` times the identity, and every term counts towards that."""
    import torch

    matrix = torch.ones(1, 1, device=device, dtype=dtype)
    while len(matrix) < size:
        matrix = torch.cat([torch.cat([matrix, matrix], 1), torch.cat([matrix, -matrix], 1)])
    answer = size * torch.eye(size, device=device, dtype=dtype)
    return matrix, matrix.flip(1), answer.flip(1)

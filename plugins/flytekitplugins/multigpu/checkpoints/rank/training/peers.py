"""The few collectives that saving needs, on torch.distributed or on Horovod."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")


def world_size_of_job() -> int:
    return int(os.environ.get("HOROVOD_SIZE") or os.environ.get("WORLD_SIZE") or 1)


class PeerFailed(Exception):
    """Another rank has raised on its way to this collective."""


class Peers:
    """All ranks that have joined. A process that has joined none is alone."""

    def __init__(self, device: torch.device | None = None) -> None:
        """`device` is where this rank's model is."""
        self.rank, self.size = 0, 1
        self._horovod: Any = sys.modules.get("horovod.torch")
        self._gpu = device if device and device.type == "cuda" else None
        self.uses_torch = dist.is_available() and dist.is_initialized()
        if self.uses_torch:
            self.rank, self.size = dist.get_rank(), dist.get_world_size()
        elif self._horovod and self._horovod.is_initialized():
            self.rank, self.size = self._horovod.rank(), self._horovod.size()
        local_rank = os.environ.get("HOROVOD_LOCAL_RANK") or os.environ.get("LOCAL_RANK") or "0"
        self.is_first_in_pod = self.size == 1 or local_rank == "0"

    def on_own_gpu(self) -> contextlib.AbstractContextManager[object]:
        """NCCL sends objects from the current device, and not all code sets that."""
        return torch.cuda.device(self._gpu) if self._gpu else contextlib.nullcontext()

    def greatest(self, values: Sequence[int]) -> list[int]:
        """Of each value, over the ranks. It costs one small collective."""
        if self.size == 1:
            return list(values)
        if not self.uses_torch:
            rows = self._horovod.allgather(torch.tensor([values], device="cpu"), name="multigpu.greatest")
            return list(rows.amax(0).tolist())
        with self.on_own_gpu():
            device = dist.distributed_c10d._get_object_coll_device()
            dist.all_reduce(tensor := torch.tensor(values, device=device), dist.ReduceOp.MAX)
        return tensor.tolist()

    def wait_for_all(self) -> None:
        self.greatest([0])

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1 and not self.uses_torch:
            values = self._horovod.allgather_object(value, name="multigpu.gather")
        elif self.size > 1:
            with self.on_own_gpu():
                dist.all_gather_object(values, value)
        if failure := next((each for each in values if isinstance(each, PeerFailed)), None):
            raise failure
        return values

    @contextlib.contextmanager
    def before_gather(self) -> Iterator[None]:
        """A rank that raises in it still takes part in the `gather` that follows, where the others raise PeerFailed."""
        try:
            yield
        except Exception as error:
            with contextlib.suppress(PeerFailed):
                self.gather(PeerFailed(f"rank {self.rank} raised {type(error).__name__}: {error}"[:500]))
            raise

    def broadcast(self, value: T, root: int) -> T:
        box = [value]
        if self.size > 1 and not self.uses_torch:
            box = [self._horovod.broadcast_object(value, root, name="multigpu.broadcast")]
        elif self.size > 1:
            with self.on_own_gpu():
                dist.broadcast_object_list(box, root)
        return box[0]

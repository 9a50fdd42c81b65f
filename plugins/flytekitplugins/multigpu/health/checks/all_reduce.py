"""The process that all-reduces with one other pod, through the library and the interface that ranks will use."""

from __future__ import annotations

import signal
import socket
import time
from datetime import timedelta

from ...protocol.roster import LOOPBACK
from ...system import child, network
from ...system.wording import describe_error
from ..core.messages import PrepareAllReduce, Probed, RunAllReduce

_ELEMENTS = {"gloo": 2**14, "nccl": 2**24}
_TIMINGS = 3
# NCCL's refusal of two ranks on one GPU, before 2.30 and since. The task may not ask that of it.
_SHARED_GPU = ("Duplicate GPU", "Multiple Ranks are using the same GPU")
# The agent's timeout decides.
_NO_LIMIT = timedelta(days=1)


def main(channel: child.Channel) -> None:
    request = channel.receive(PrepareAllReduce)
    try:
        import torch.distributed as dist

        is_available = dist.is_available()
    except Exception:
        is_available = False
    try:
        if is_available:
            _all_reduce(channel, request)
        else:
            channel.send(Probed(0, error="torch.distributed is not available", skipped=True))
    except Exception as error:
        channel.send(judge(error))
    while True:  # Leaving would take the store away from a partner that is still at work.
        signal.pause()


def judge(error: Exception) -> Probed:
    """A torch that is too old for our store says nothing about the node. Nor do two pods that share a GPU."""
    reason = " ".join(describe_error(error).split())
    is_excused = isinstance(error, NotImplementedError) or any(words in reason for words in _SHARED_GPU)
    return Probed(0, error=reason, skipped=is_excused)


def _all_reduce(channel: child.Channel, request: PrepareAllReduce) -> None:
    import torch
    import torch.distributed as dist
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    torch.set_num_threads(1)
    listener: socket.socket | None = None
    if request.rank == 0:
        listener = network.listen(loopback_only=request.assignment.address == LOOPBACK)
    channel.send(Probed(0, port=listener.getsockname()[1] if listener else 0))
    host = channel.receive(RunAllReduce).host
    store = TCPStore(
        host.address,
        host.port,
        is_master=listener is not None,
        timeout=_NO_LIMIT,
        wait_for_workers=False,
        master_listen_fd=listener.detach() if listener else None,
    )
    dist.init_process_group(request.backend, store=store, rank=request.rank, world_size=2, timeout=_NO_LIMIT)
    device = "cuda:0" if request.backend == "nccl" else "cpu"
    pattern = (torch.arange(_ELEMENTS[request.backend], device=device) % 251).float()
    timings = []
    for _ in range(_TIMINGS):
        values = pattern * (request.rank + 1)
        began = time.perf_counter()
        dist.all_reduce(values)
        is_right = torch.equal(values, pattern * 3)
        timings.append(time.perf_counter() - began)
        if not is_right:
            raise ArithmeticError("the sum is wrong")
    channel.send(Probed(0, seconds=min(timings)))

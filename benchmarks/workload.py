"""What the ranks of every contender run. BENCH_SCENARIO says what to do, and events go to BENCH_DIRECTORY."""

import itertools
import json
import os
import signal
import time
from pathlib import Path

import torch

ON_HOROVOD = "HOROVOD_RANK" in os.environ


def shared(name):
    return Path(os.environ["BENCH_DIRECTORY"], name)


def note(event, **fields):
    with shared("events").open("a") as events:
        events.write(json.dumps({"event": event, "time": time.monotonic(), "pid": os.getpid(), **fields}) + "\n")


def join():
    """The rank, and a function that all-reduces a number."""
    if ON_HOROVOD:
        import horovod.torch as hvd

        hvd.init()
        return hvd.rank(), lambda value=0: hvd.allreduce(torch.tensor([float(value)]), op=hvd.Sum).item()
    torch.distributed.init_process_group("gloo")

    def all_reduce(value=0):
        torch.distributed.all_reduce(tensor := torch.tensor([float(value)]))
        return tensor.item()

    return torch.distributed.get_rank(), all_reduce


def count_steps(rank):
    model = torch.nn.Sequential(*(torch.nn.Linear(192, 192) for _ in range(3)))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    if ON_HOROVOD:
        import horovod.torch as hvd

        optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
    else:
        model = torch.nn.parallel.DistributedDataParallel(model)
    batch = torch.randn(int(os.environ["BENCH_BATCH"]), 192)
    counter = os.open(shared(f"steps-{rank}"), os.O_WRONLY | os.O_CREAT)
    for step in itertools.count():
        os.pwrite(counter, step.to_bytes(8, "little"), 0)
        if step == 50:
            note("warm")
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()


def work():
    scenario, crashed_before = os.environ["BENCH_SCENARIO"], shared("crashed").exists()
    rank, all_reduce = join()
    all_reduce()
    note("reduced", rank=rank)
    if scenario == "crash" and not crashed_before:
        for _ in range(20):
            time.sleep(0.05)
            all_reduce()
        if rank == 1:
            shared("crashed").touch()
            note("killed")
            os.kill(os.getpid(), signal.SIGKILL)
        all_reduce()
    if scenario == "steps":
        count_steps(rank)
    while scenario == "train" and not all_reduce(shared("stop").exists()):
        time.sleep(0.05)  # A GPU would be doing the work.
        if rank == 0:
            note("step")
    all_reduce()
    note("returning")


if __name__ == "__main__":
    work()

"""What test jobs import inside their ranks. It travels in every test bundle."""

import json
import os
import time
from pathlib import Path


class Gang:
    """The same few calls on torch.distributed and on Horovod, whichever launched this rank."""

    def __init__(self):
        import torch

        self.torch = torch
        self.on_horovod = "HOROVOD_RANK" in os.environ
        if self.on_horovod:
            import horovod.torch as hvd

            hvd.init()
            self.library, self.rank, self.size = hvd, hvd.rank(), hvd.size()
        else:
            import torch.distributed as dist

            dist.init_process_group("gloo")
            self.library, self.rank, self.size = dist, dist.get_rank(), dist.get_world_size()

    def sum(self, value=1.0):
        tensor = self.torch.tensor([float(value)])
        if self.on_horovod:
            return self.library.allreduce(tensor, op=self.library.Sum).item()
        self.library.all_reduce(tensor)
        return tensor.item()

    def gather(self, value):
        if self.on_horovod:
            return self.library.allgather_object(value)
        values = [None] * self.size
        self.library.all_gather_object(values, value)
        return values

    def gather_json(self, value):
        return json.dumps(self.gather(value))

    def leave(self):
        if self.on_horovod:
            self.library.shutdown()
        else:
            self.library.destroy_process_group()


def own_rank():
    return int(os.environ.get("HOROVOD_RANK") or os.environ.get("RANK") or 0)


def shared(name):
    """A path that the test and all its pods can see."""
    return Path(os.environ["TEST_SHARED"], name)


def count_run(name="runs"):
    """How many times this rank has been here before, over restarts and retries."""
    with shared(f"{name}-{own_rank()}").open("ab") as file:
        file.write(b".")
        return file.tell() - 1


def wait_for(name):
    while not shared(name).exists():
        time.sleep(0.02)

"""No model: one all-reduce, or with `forever` one in every step."""

import os
import sys
import time

import torch
from events import note


def join():
    """A function that all-reduces."""
    if "HOROVOD_RANK" in os.environ:
        import horovod.torch as hvd

        hvd.init()
        return lambda: hvd.allreduce(torch.zeros(1), op=hvd.Sum)
    torch.distributed.init_process_group("gloo")
    return lambda: torch.distributed.all_reduce(torch.zeros(1))


all_reduce = join()
all_reduce()
note("running")
while "forever" in sys.argv:
    time.sleep(0.05)  # A GPU would be doing the work.
    all_reduce()
all_reduce()
note("returning")

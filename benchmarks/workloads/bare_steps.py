"""Steps with all the calls and collectives of real ones, and next to no arithmetic: bare_steps.py SECONDS"""

import itertools
import os
import sys
import time
from pathlib import Path

import torch
from events import RANK, note

model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
if "HOROVOD_RANK" in os.environ:
    import horovod.torch as hvd

    hvd.init()
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
else:
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)

batch, seconds = torch.ones(1, 4), float(sys.argv[1])
counter = os.open(Path(os.environ["BENCH_DIRECTORY"], f"steps-{RANK}"), os.O_WRONLY | os.O_CREAT)
for step in itertools.count():
    os.pwrite(counter, step.to_bytes(8, "little"), 0)
    if step == 50:
        note("running")
    optimizer.zero_grad()
    model(batch).sum().backward()
    time.sleep(seconds)  # Horovod's all-reduces end meanwhile, so that it does not spin for them.
    optimizer.step()

"""Steps with all the calls and collectives of real ones, and a sleep for their arithmetic: bare_steps.py SECONDS PHASE

Ten models step between two sleeps, since the CPU time of waking up varies by more than watching costs. They wake at
PHASE, from 0 to 1, of a period that all jobs share, so that jobs do not get in each other's way.
"""

import os
import sys
import time

import torch
from events import note

MODELS = 10

os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})  # So that no job is luckier in where its threads run.
models = [torch.nn.Linear(4, 4) for _ in range(MODELS)]
optimizers = [torch.optim.SGD(model.parameters(), lr=1e-4) for model in models]
if "HOROVOD_RANK" in os.environ:
    import horovod.torch as hvd

    hvd.init()
    optimizers = [hvd.DistributedOptimizer(optimizers[n], models[n].named_parameters(str(n))) for n in range(MODELS)]
else:
    torch.distributed.init_process_group("gloo")
    models = [torch.nn.parallel.DistributedDataParallel(model) for model in models]

batch, period, phase = torch.ones(1, 4), MODELS * float(sys.argv[1]), float(sys.argv[2])
note("running")
while True:
    before = time.process_time()
    for model in models:
        model.zero_grad()
        model(batch).sum().backward()
    # Horovod's all-reduces end meanwhile, so that it does not spin for them.
    time.sleep(period * (0.5 + (phase - time.monotonic() / period - 0.5) % 1))
    for optimizer in optimizers:
        optimizer.step()
    note("steps", count=MODELS, cpu=time.process_time() - before)

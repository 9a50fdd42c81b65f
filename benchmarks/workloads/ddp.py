"""A hand-written loop with DDP and Adam, on 3 MB of state. With `steps`, `checkpoints.steps` drives it."""

import itertools
import sys

import torch
from events import clock_steps

torch.distributed.init_process_group("gloo")
layers = [torch.nn.Linear(256, 512), torch.nn.ReLU(), torch.nn.Linear(512, 256)]
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
optimizer = torch.optim.Adam(model.parameters())
loader = torch.utils.data.DataLoader(torch.randn(4096, 256), batch_size=16, shuffle=True)
clock_steps(model)

if "steps" in sys.argv:
    from flytekitplugins.multigpu import checkpoints

    batches = checkpoints.steps(10**9, loader, model=model, optimizer=optimizer)
else:
    batches = enumerate(itertools.chain.from_iterable(itertools.repeat(loader)))
for _, batch in batches:
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(batch), batch).backward()
    optimizer.step()

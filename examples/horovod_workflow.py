"""Horovod on 2 pods of 2 ranks, between two ordinary tasks.

pyflyte run --remote examples/horovod_workflow.py learn_spirals
"""

from pathlib import Path

import torch
from flytekit import current_context, task, workflow
from flytekit.types.file import FlyteFile
from spirals import accuracy, gpu_for_each_rank, make_network, make_points, resume, save
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from flytekitplugins.multigpu import SafeHorovod


def saved(value: object, name: str) -> FlyteFile:
    path = Path(current_context().working_directory, name)
    torch.save(value, path)
    return FlyteFile(str(path))


@task
def generate(count: int) -> FlyteFile:
    return saved(make_points(count, seed=0).tensors, "points.pt")


@task(task_config=SafeHorovod(nnodes=2, nproc_per_node=2))
def train(points: FlyteFile, epochs: int) -> FlyteFile:
    import horovod.torch as hvd  # Here, so that registering the task needs no Horovod.

    hvd.init()
    device = torch.device("cuda", hvd.local_rank()) if gpu_for_each_rank() else torch.device("cpu")
    data = TensorDataset(*torch.load(points.download()))
    sampler = DistributedSampler(data, num_replicas=hvd.size(), rank=hvd.rank())
    print(f"I have {len(sampler)} of the {len(data)} points, on {device}")

    torch.manual_seed(0)
    network = make_network().to(device)
    hvd.broadcast_parameters(network.state_dict(), root_rank=0)
    optimizer = hvd.DistributedOptimizer(torch.optim.Adam(network.parameters(), lr=0.01), network.named_parameters())
    for epoch in range(resume(network, optimizer), epochs):
        sampler.set_epoch(epoch)
        losses = []
        for batch, arms in DataLoader(data, batch_size=64, sampler=sampler):
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(network(batch.to(device)), arms.to(device))
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        mean_loss = hvd.allreduce(torch.tensor(losses).mean())
        if hvd.rank() == 0:
            print(f"epoch {epoch}: loss {mean_loss:.3f}")
        save(network, optimizer, epoch + 1, hvd.rank())
    return saved(network.cpu().state_dict(), "weights.pt")


@task
def evaluate(weights: FlyteFile) -> float:
    network = make_network()
    network.load_state_dict(torch.load(weights.download()))
    return accuracy(network, make_points(1000, seed=1))


@workflow
def learn_spirals(epochs: int = 6) -> float:
    return evaluate(weights=train(points=generate(count=4096), epochs=epochs))

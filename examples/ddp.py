"""Plain DistributedDataParallel, written as for torchrun. After a fault it resumes from its last epoch.

pyflyte run examples/ddp.py train
"""

import os

import torch
import torch.distributed as dist
from flytekit import task
from spirals import accuracy, gpu_for_each_rank, make_network, make_points, resume, save
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from flytekitplugins.multigpu import ElasticTorch


@task(task_config=ElasticTorch(nnodes=2, nproc_per_node=2))
def train(epochs: int = 6) -> float:
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if gpu_for_each_rank() else torch.device("cpu")
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    data = make_points(4096, seed=0)
    sampler = DistributedSampler(data)

    torch.manual_seed(0)
    network = DistributedDataParallel(make_network().to(device))
    optimizer = torch.optim.Adam(network.parameters(), lr=0.01)
    for epoch in range(resume(network, optimizer), epochs):
        sampler.set_epoch(epoch)
        for batch, arms in DataLoader(data, batch_size=64, sampler=sampler):
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(network(batch.to(device)), arms.to(device))
            loss.backward()
            optimizer.step()
        if dist.get_rank() == 0:
            print(f"epoch {epoch}: loss {loss.item():.3f}")
        save(network, optimizer, epoch + 1, dist.get_rank())
    dist.destroy_process_group()
    return accuracy(network.module, make_points(1000, seed=1))

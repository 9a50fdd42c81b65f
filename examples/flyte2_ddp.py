"""DistributedDataParallel on Flyte 2. A parent task trains on two pods, and then scores the stored model.

cd examples && flyte run --local flyte2_ddp.py main
"""

import os

import flyte
import torch
import torch.distributed as dist
from flyte.io import File
from spirals import accuracy, gpu_for_each_rank, make_network, make_points, resume, save
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from flytekitplugins.multigpu import ElasticTorch

# On a cluster, give both an `image`, such as `multigpu_flyte2_image(...)`.
training = flyte.TaskEnvironment("training", plugin_config=ElasticTorch(nnodes=2, nproc_per_node=2))
scoring = flyte.TaskEnvironment("scoring", depends_on=[training])


@training.task
def train(epochs: int = 6) -> File | None:
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if gpu_for_each_rank() else torch.device("cpu")
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank, data = dist.get_rank(), make_points(4096, seed=0)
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
        if rank == 0:
            print(f"epoch {epoch}: loss {loss.item():.3f}")
        save(network, optimizer, epoch + 1, rank)
    dist.destroy_process_group()
    if rank != 0:
        return None
    model = File.new_remote("model.pt")
    with model.open_sync("wb") as stream:
        torch.save(network.module.state_dict(), stream)
    return model


@scoring.task
async def main(epochs: int = 6) -> float:
    model = await train.aio(epochs)
    network = make_network()
    network.load_state_dict(torch.load(await model.download(), map_location="cpu"))
    return accuracy(network, make_points(1000, seed=1))

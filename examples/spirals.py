"""The examples' data and model: three interleaved spirals, and a small network that learns to tell them apart."""

import math
import os

import torch
from torch.utils.data import TensorDataset

from flytekitplugins.multigpu import checkpoints

ARMS = 3


def make_points(count: int, seed: int) -> TensorDataset:
    generator = torch.Generator().manual_seed(seed)
    arm = torch.randint(ARMS, (count,), generator=generator)
    radius = 0.1 + 0.9 * torch.rand(count, generator=generator)
    angle = 2 * math.pi * arm / ARMS + 5 * radius + 0.15 * torch.randn(count, generator=generator)
    return TensorDataset(torch.stack([radius * angle.cos(), radius * angle.sin()], dim=1), arm)


def make_network() -> torch.nn.Module:
    return torch.nn.Sequential(
        torch.nn.Linear(2, 64), torch.nn.ReLU(), torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, ARMS)
    )


def accuracy(network: torch.nn.Module, data: TensorDataset) -> float:
    points, arms = data.tensors
    with torch.no_grad():
        return (network.cpu()(points).argmax(dim=1) == arms).float().mean().item()


def save(network: torch.nn.Module, optimizer: torch.optim.Optimizer, epochs_done: int, rank: int) -> None:
    """Rank 0 writes the state, and every rank calls `checkpoints.save`."""
    path = checkpoints.scratch_dir() / "state.pt"
    if rank == 0:
        torch.save((network.state_dict(), optimizer.state_dict(), epochs_done), path)
    checkpoints.save(path, step=epochs_done)


def resume(network: torch.nn.Module, optimizer: torch.optim.Optimizer) -> int:
    """Loads the newest checkpoint, if there is one, and returns the number of epochs done."""
    if (path := checkpoints.latest()) is None:
        return 0
    weights, moments, epochs_done = torch.load(path, map_location="cpu")
    network.load_state_dict(weights)
    optimizer.load_state_dict(moments)
    return epochs_done


def gpu_for_each_rank() -> bool:
    """The examples use GPUs only where every rank of the pod can have its own."""
    ranks = os.environ.get("LOCAL_WORLD_SIZE") or os.environ["HOROVOD_LOCAL_SIZE"]
    return torch.cuda.device_count() >= int(ranks)

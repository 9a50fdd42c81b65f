"""The examples' data and model: three interleaved spirals, and a small network that learns to tell them apart."""

import math
import os

import torch
from torch.utils.data import TensorDataset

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


def gpu_for_each_rank() -> bool:
    """The examples use GPUs only where every rank of the pod can have its own."""
    ranks = os.environ.get("LOCAL_WORLD_SIZE") or os.environ["HOROVOD_LOCAL_SIZE"]
    return torch.cuda.device_count() >= int(ranks)

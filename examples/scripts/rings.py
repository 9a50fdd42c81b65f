"""The scripts' data and model: points on three rings, and a small network that learns which ring each is on."""

import math

import torch
from torch.utils.data import TensorDataset

RINGS = 3


def make_points(count: int) -> TensorDataset:
    generator = torch.Generator().manual_seed(0)
    ring = torch.randint(RINGS, (count,), generator=generator)
    radius = 1 + ring + 0.1 * torch.randn(count, generator=generator)
    angle = 2 * math.pi * torch.rand(count, generator=generator)
    return TensorDataset(torch.stack([radius * angle.cos(), radius * angle.sin()], dim=1), ring)


def make_network(width: int) -> torch.nn.Module:
    return torch.nn.Sequential(torch.nn.Linear(2, width), torch.nn.ReLU(), torch.nn.Linear(width, RINGS))

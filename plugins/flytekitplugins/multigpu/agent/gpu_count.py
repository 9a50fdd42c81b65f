"""A process that counts the visible GPUs as the ranks will see them, so that the agent never touches CUDA."""

from __future__ import annotations

from dataclasses import dataclass

from ..protocol import wire
from ..system import child


@dataclass(frozen=True)
class GpuCount(wire.Message):
    count: int


def main(channel: child.Channel) -> None:
    import torch

    channel.send(GpuCount(torch.cuda.device_count()))

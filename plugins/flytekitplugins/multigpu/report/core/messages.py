"""What pods tell the lead only for the report. Times are ages, so that no two clocks are ever compared."""

from __future__ import annotations

from dataclasses import dataclass

from ...protocol.wire import Message
from .model import Check


@dataclass(frozen=True)
class PodStatus(Message):
    """All that a pod has to say of its start-up and its health."""

    phase_ages: dict[str, float]
    checks: tuple[Check, ...]
    gpus: tuple[str, ...]


@dataclass(frozen=True)
class RanksRunning(Message):
    """Each of the pod's ranks has joined its group."""

    round: int


@dataclass(frozen=True)
class Pace(Message):
    """For each of the pod's ranks: how often it was looked at since the last Pace, and how often it was waiting."""

    round: int
    looks: tuple[int, ...]
    waits: tuple[int, ...]


@dataclass(frozen=True)
class LastOutput(Message):
    round: int
    text: str

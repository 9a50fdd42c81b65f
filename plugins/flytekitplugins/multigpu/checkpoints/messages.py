"""What ranks, their agent and its checkpoint worker say to each other."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from ..settings.timeouts import Limits
from ..wire import Message
from .attempts import Attempt

# Set in a rank and inherited by its children.
SCRATCH_VARIABLE = "_FLYTE_MULTIGPU_SCRATCH"
ATTEMPT_VARIABLE = "_FLYTE_MULTIGPU_CHECKPOINTS"


def transfer_limit(limits: Limits) -> float:
    """How long a rank may wait for a snapshot or a download."""
    return max(limits.startup, limits.collective)


def outage_patience(limits: Limits) -> float:
    """Well within `transfer_limit`, so that an outage is reported as one."""
    return min(600.0, transfer_limit(limits) / 2)


@dataclass(frozen=True)
class CheckpointPlace(Message):
    attempt: Attempt


@dataclass(frozen=True)
class SaveWanted(Message):
    id: int
    path: str
    step: int


@dataclass(frozen=True)
class LatestWanted(Message):
    id: int


@dataclass(frozen=True)
class CheckpointAnswer(Message):
    id: int
    outcome: Literal["begun", "done", "misuse", "disk", "unavailable"]
    """A save has "begun" once all the pod's ranks have asked for it, and another answer follows."""
    text: str = ""
    """The path, or what went wrong."""


@dataclass(frozen=True)
class KeepCheckpoints(Message):
    """The worker's first message."""

    attempt: Attempt
    round: int
    position: int
    pods: int
    directory: str
    began: float
    patience: float


@dataclass(frozen=True)
class SnapshotWanted(Message):
    id: int
    era: int
    step: int
    paths: tuple[str, ...]


@dataclass(frozen=True)
class FinishUploads(Message):
    """The worker exits once nothing is pending."""

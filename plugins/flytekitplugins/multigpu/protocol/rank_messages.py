"""What a rank and its agent tell each other of its start and its end."""

from __future__ import annotations

from dataclasses import dataclass

from ..settings.timeouts import ResolvedTimeouts
from .wire import Message

# Set in a rank and inherited by its children: a task that is called there must not start ranks of its own.
IN_RANK_VARIABLE = "_FLYTE_MULTIGPU_RANK"
# In a local run, where a rank leaves its exception for the caller.
EXCEPTIONS_VARIABLE = "_FLYTE_MULTIGPU_EXCEPTIONS"
# A file in rank 0's directory, which the agent removes when rank 0 may convert its outputs.
OTHERS_AT_WORK = "others-at-work"


@dataclass(frozen=True)
class CredentialsSet(Message):
    """Goes no further than the rank's own agent."""

    values: tuple[str, ...]


@dataclass(frozen=True)
class ExitHandlersEnded(Message):
    pass


@dataclass(frozen=True)
class RankAssignment(Message):
    round: int
    rank: int
    world_size: int
    pod: str
    launcher: str
    command: tuple[str, ...]
    output_prefix: str
    held_outputs_uri: str
    directory: str
    pod_directory: str
    shares_pod: bool
    timeouts: ResolvedTimeouts
    report_only: bool
    has_checkpoints: bool = False
    auto_resume: bool = False

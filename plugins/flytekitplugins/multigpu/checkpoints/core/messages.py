"""What ranks, their agent, its checkpoint worker and the grouper of calls say to each other."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field

from ...protocol.wire import Message
from ...settings.timeouts import ResolvedTimeouts
from ...storage.outage import OUTAGE_TIMEOUT
from .attempts import Attempt
from .format import Name

# Set in a rank and inherited by its children.
SCRATCH_VARIABLE = "_FLYTE_MULTIGPU_SCRATCH"


def transfer_timeout(timeouts: ResolvedTimeouts) -> float:
    """How long a snapshot or a download may stand still. It outlasts an outage, which is then reported as one."""
    return max(timeouts.startup, timeouts.collective) + OUTAGE_TIMEOUT


@dataclass(frozen=True)
class SaveId:
    round: int
    era: int
    step: int

    @property
    def name(self) -> Name:
        return Name(self.round, self.era, self.step)


# Between a rank and its agent.


@dataclass(frozen=True)
class SaveWanted(Message):
    id: int
    path: str
    step: int
    counts: dict[str, int] = field(default_factory=dict)
    """The collectives that the rank has begun. Empty if they do not tell where in the program the call is."""
    volume: str = ""
    """Empty for a path that no other pod can see."""
    has_files: bool = True
    site: str = ""
    """The same for calls from the same place in the program."""


@dataclass(frozen=True)
class LatestWanted(Message):
    id: int
    rank: int
    only_step: bool = False


class Outcome(str, enum.Enum):
    WORKING = "working"
    DONE = "done"
    MISUSE = "misuse"
    DISK_ERROR = "disk"
    UNAVAILABLE = "unavailable"


@dataclass(frozen=True)
class CheckpointAnswer(Message):
    id: int
    outcome: Outcome
    """After WORKING, which comes when the work begins and while it moves, another answer follows."""
    text: str = ""
    """The path, or what went wrong."""
    step: int | None = None
    """Of the checkpoint at that path."""


# From a pod to the grouper.


@dataclass(frozen=True)
class PodRanks(Message):
    position: int
    ranks: tuple[int, ...]


@dataclass(frozen=True)
class SaveCalled(Message):
    position: int
    rank: int
    call: SaveWanted
    """A path in the scratch directory is relative to it."""


@dataclass(frozen=True)
class VolumeSeen(Message):
    save: SaveId
    position: int
    volume: str


@dataclass(frozen=True)
class RanksWentOn(Message):
    """They have begun a collective that comes after the save."""

    save: SaveId
    ranks: tuple[int, ...]


class Ending(str, enum.Enum):
    RETURNED = "returned"
    PREEMPTED = "preempted"
    FAILED = "failed"


@dataclass(frozen=True)
class RanksEnded(Message):
    ranks: tuple[int, ...]
    how: Ending


@dataclass(frozen=True)
class SnapshotTaken(Message):
    save: SaveId
    part: int
    outcome: Outcome = Outcome.DONE
    text: str = ""
    """Its fingerprint, or what went wrong."""


@dataclass(frozen=True)
class Found:
    pod: str
    same_disk: bool
    digests: dict[str, str]


@dataclass(frozen=True)
class PathInspected(Message):
    save: SaveId
    position: int
    found: Found


# From the grouper to a pod.


@dataclass(frozen=True)
class SaveBegun(Message):
    """Asks for VolumeSeen if there is a `volume`, and for RanksWentOn."""

    save: SaveId
    call: SaveWanted


@dataclass(frozen=True)
class Source:
    path: str
    ranks: tuple[int, ...]
    identity: str


@dataclass(frozen=True)
class TakeSnapshot(Message):
    save: SaveId
    part: int
    sources: tuple[Source, ...]
    unless: str = ""
    """The fingerprint of what a pod on the same volume has taken."""
    early: bool = False
    """Whether a rank that sees these files may not have come this far. The agent then adds the next two."""
    called_at: float = 0.0
    absent_pids: tuple[int, ...] = ()


@dataclass(frozen=True)
class AnswerRanks(Message):
    ranks: tuple[int, ...]
    outcome: Outcome
    text: str = ""


@dataclass(frozen=True)
class InspectPath(Message):
    save: SaveId
    path: str
    same_disk: bool


@dataclass(frozen=True)
class SaveIsInspected(Message):
    """Only pods' answers to InspectPath are missing, so a pod whose ranks have ended should stay for the outcome."""

    save: SaveId


@dataclass(frozen=True)
class SaveIsWhole(Message):
    """It is complete once that many parts are stored, if they hold all that was `found`."""

    save: SaveId
    parts: int
    by_some_ranks: bool = False
    found: tuple[Found, ...] = ()


@dataclass(frozen=True)
class SaveIsVoid(Message):
    save: SaveId


@dataclass(frozen=True)
class SavesAreUnclear(Message):
    reason: str
    withdraws: bool = False
    """Whether the round's earlier saves by some ranks were not whole after all."""
    quiet: bool = False
    """Whether the doubt is likely to pass."""


# Between the agent and its worker, beside some of the above.


@dataclass(frozen=True)
class StandBy(Message):
    """Has a worker connect to the store before its round has begun."""

    prefix: str


@dataclass(frozen=True)
class KeepCheckpoints(Message):
    """The worker's first message of its round."""

    attempt: Attempt
    round: int
    directory: str
    pod: str
    position: int = 0
    pods: int = 1
    ranks: tuple[int, ...] = (0,)
    world: int = 1
    largest_world: int = 1
    began: float = 0.0


@dataclass(frozen=True)
class Hurry(Message):
    """A pod of the job is being taken away."""


@dataclass(frozen=True)
class WorkMoved(Message):
    pass


@dataclass(frozen=True)
class FinishUploads(Message):
    """The worker exits once nothing is pending."""

"""What pods and the coordinator say to each other."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum
from typing import Literal

from .failure import Failure
from .wire import Message

# Raise this when pods of two releases could misunderstand each other. `Hello` itself must stay readable.
PROTOCOL = 3


@dataclass(frozen=True)
class Hello(Message):
    index: int
    name: str
    incarnation: str
    """Tells one run of a pod's container from the next."""
    address: str
    """The pod's end of the route to the lead."""
    lead_address: str
    protocol: int = PROTOCOL
    release: str = ""
    node: str = ""
    proof: str = ""
    has_run: bool = False
    """Whether this run of its container has hosted ranks. None has, in a job that is resumed."""


@dataclass(frozen=True)
class Welcome(Message):
    proof: str


@dataclass(frozen=True)
class Note(Message):
    """Left in the blob store, again and again, by a pod that does not hear the lead."""

    serial: int
    obstacle: str = ""


@dataclass(frozen=True)
class Heartbeat(Message):
    step: str = ""
    memory_used: int = 0
    memory_limit: int = 0


@dataclass(frozen=True)
class Ready(Message):
    slots: int
    digest: str | None = None
    versions: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Unfit(Message):
    """The pod cannot host ranks."""

    failure: Failure


@dataclass(frozen=True)
class Leaving(Message):
    """The pod got SIGTERM. It says so before its ranks hear of it, so none of them can seem to finish first."""


@dataclass(frozen=True)
class Progressed(Message):
    """A checkpoint is complete, so a restart would not begin where this round did."""

    step: int | None = None
    is_whole: bool = True
    """False if further saves may belong to it, so that this is no moment to stop the ranks."""
    is_stored: bool = True
    """False for a snapshot in the pods."""


@dataclass(frozen=True)
class AskedForCheckpoint(Message):
    """A rank has looked for a checkpoint, so the code would resume from one."""


@dataclass(frozen=True)
class Resumed(Message):
    """A rank has been given a checkpoint. Flyte's own checkpoints have no step."""

    step: int | None = None


@dataclass(frozen=True)
class Relay(Message):
    """Passed on unread to the pod at `position` in the round, for its services."""

    round: int
    position: int
    line: str


@dataclass(frozen=True)
class PodAssignment:
    """A pod's part in one round."""

    index: int
    name: str
    address: str
    first_rank: int
    slots: int

    @property
    def ranks(self) -> range:
        return range(self.first_rank, self.first_rank + self.slots)


@dataclass(frozen=True)
class Open(Message):
    """Asks one pod to open the round's rendezvous."""

    round: int
    address: str
    assignments: tuple[PodAssignment, ...]


@dataclass(frozen=True)
class Rendezvous:
    """The variables that lead ranks to each other."""

    shared: dict[str, str] = field(default_factory=dict)
    by_rank: dict[str, dict[str, str]] = field(default_factory=dict)


@dataclass(frozen=True)
class Opened(Message):
    round: int
    rendezvous: Rendezvous


@dataclass(frozen=True)
class Start(Message):
    round: int
    assignment: PodAssignment
    position: int
    """The pod's place among the round's pods, without gaps."""
    pods: int
    world_size: int
    rendezvous: Rendezvous
    restarts: int = 0
    """How many have been charged, in the whole attempt."""
    restarts_left: int = 0


@dataclass(frozen=True)
class HeldOutputs:
    """Rank 0's result, waiting in the blob store for the verdict."""

    uri: str
    file_name: str


@dataclass(frozen=True)
class RankAwaits(Message):
    """The rank's function has returned, and it waits for `what`. Empty once that is over."""

    round: int
    rank: int
    what: str


@dataclass(frozen=True)
class RankReturned(Message):
    """The rank's function and threads have ended. Sent only in a task whose outputs may be files."""

    round: int
    rank: int


@dataclass(frozen=True)
class AllReturned(Message):
    """Rank 0 may convert its outputs."""

    round: int


@dataclass(frozen=True)
class ReturnedFiles:
    prefix: str
    """Where rank 0 has recorded which files and directories it uploaded."""
    has_directory: bool


@dataclass(frozen=True)
class RankFinished(Message):
    """The rank has its result. Its agent passes this on once its exit handlers have ended too."""

    round: int
    rank: int
    outputs: HeldOutputs | None = None
    files: ReturnedFiles | None = None


CollectionStep = Literal["list", "compare", "upload"]


@dataclass(frozen=True)
class CollectFiles(Message):
    round: int
    step: CollectionStep
    prefix: str
    pods: int


@dataclass(frozen=True)
class FilesCollected(Message):
    round: int
    step: CollectionStep


@dataclass(frozen=True)
class DiskFull(Message):
    """Empty once there is room again."""

    directory: str


@dataclass(frozen=True)
class RoundFailed(Message):
    round: int
    failure: Failure


class StopReason(str, Enum):
    FINISHED = "finished"
    FAILED = "failed"
    PREEMPTED = "preempted"


@dataclass(frozen=True)
class Stop(Message):
    round: int
    stop_reason: StopReason
    failed_rank: int | None = None
    is_last: bool = False
    """Whether, as far as is known, the attempt fails with this round."""


@dataclass(frozen=True)
class Finishing(Message):
    """Sent with each heartbeat while a pod whose ranks are gone still has rightful work, such as an upload."""

    work: str


@dataclass(frozen=True)
class Stopped(Message):
    """No process of the round is left in this pod."""

    round: int


@dataclass(frozen=True)
class Dismiss(Message):
    """The job goes on without this pod."""

    reason: str


@dataclass(frozen=True)
class Verdict(Message):
    """Success if there is no failure. A pod is sent the verdict only once it is stored."""

    failure: Failure | None = None
    outputs: HeldOutputs | None = None
    term: int | None = None
    """Set if it is provisional, to the term that it ends. A lead with a later term withdraws it."""

    @property
    def is_provisional(self) -> bool:
        return self.term is not None

"""What pods tell the coordinator about their ranks. Times are ages, so that no two clocks are ever compared."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from ...protocol.messages import Heartbeat
from ...protocol.wire import Message
from ...settings.timeouts import ResolvedTimeouts
from .side_failures import SideFailure

WORLD = "world"

WaitKind = Literal["join", "collective", "transfer", "call"]
Condition = Literal["starting", "running", "returned", "finished", "silent", "stopped"]


def settle_time(timeouts: ResolvedTimeouts) -> float:
    """How long a rank's counters must stand still before anybody looks at what it waits for."""
    return min(10.0, min(timeouts.hang, timeouts.collective, timeouts.idle, timeouts.startup) / 8)


def pack_ranks(ranks: Iterable[int]) -> str:
    """Short for the evenly spaced groups of a device mesh, however large."""
    ordered = sorted(ranks)
    if len(ordered) > 2 and ordered == list(spaced := range(ordered[0], ordered[-1] + 1, ordered[1] - ordered[0])):
        return f"{spaced.start}:{spaced.stop}:{spaced.step}"
    return ",".join(map(str, ordered))


@functools.lru_cache(maxsize=16384)
def unpack_ranks(packed: str) -> Sequence[int]:
    return range(*map(int, packed.split(":"))) if ":" in packed else tuple(map(int, packed.split(",")))


@dataclass(frozen=True)
class Wait:
    """Something that a rank cannot finish without others. A "call" is known only from the rank's stack."""

    kind: WaitKind
    operation: str
    group: str = WORLD
    members: str = ""
    """From `pack_ranks`; empty for every rank. For a transfer, the other end."""
    number: int = 0
    """The collective's place in its group, from 1. Zero if unknown."""
    spins: Literal["", "cpu", "gpu"] = ""
    """What the wait itself keeps busy. Waiting on a GPU spins the CPU too."""
    by_name: bool = False
    """Horovod pairs operations by their names, torch by their order."""
    allowance: float = 0.0
    """How long the code itself has said that it may wait for ranks that work."""
    is_authors: bool = False
    """Whether the task's author said so, and not a library. Then it holds for idle ranks too."""


@dataclass(frozen=True)
class Section:
    name: str
    timeout: float
    age: float


@dataclass(frozen=True)
class RankState:
    rank: int
    still: float = 0.0
    """Seconds since it last began or finished a collective, a send or a receive."""
    quiet: float = 0.0
    """Seconds since it did that, or any work."""
    since_lone_work: float = math.inf
    """Seconds since it worked far from any collective. A rank that only sleeps may be waiting for such work."""
    since_section: float = math.inf
    condition: Condition = "running"
    joined: bool = True
    waits: tuple[Wait, ...] = ()
    runs_on: bool = False
    """Whether its main thread goes on in spite of `waits`, as it can after an asynchronous call."""
    entered: dict[str, int] = field(default_factory=dict)
    """How many collectives of each group it has begun."""
    section: Section | None = None
    collectives: int = 0
    work: str = ""
    """What its last work was."""
    side_still: float = math.inf
    """Finite if `waits` are those of a thread that the main thread does not wait for: the seconds since that moved."""


@dataclass(frozen=True)
class StackGroup:
    """Shared by all of `ranks`."""

    ranks: tuple[int, ...]
    text: str
    location: str = ""
    child: str = ""
    """What kind of child process it belongs to. Empty for the rank itself."""
    awaits: Literal["", "peers", "helpers"] = ""
    """Whether its main thread is in a collective, or waits for a thread, a queue or a process."""
    side_failures: tuple[SideFailure, ...] = ()


@dataclass(frozen=True)
class StallHeartbeat(Heartbeat):
    """Sent only around stalls and sections. It can prompt a RankStatesRequest, but never a verdict."""

    round: int = 0
    states: tuple[RankState, ...] = ()


@dataclass(frozen=True)
class RankStatesRequest(Message):
    round: int
    number: int


@dataclass(frozen=True)
class RankStatesReply(Message):
    round: int
    number: int
    states: tuple[RankState, ...]
    stacks: tuple[StackGroup, ...]


@dataclass(frozen=True)
class OverviewWanted(Message):
    """Somebody ran `flyte-multigpu stacks`."""


@dataclass(frozen=True)
class Overview(Message):
    text: str

"""What pods and the coordinator say about health."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Literal

from ...protocol.failure import shorten
from ...protocol.messages import PodAssignment
from ...protocol.wire import Message

Status = Literal["skipped", "pass", "warn", "fail"]
STATUSES: tuple[Status, ...] = ("skipped", "pass", "warn", "fail")
Backend = Literal["gloo", "nccl"]

REACHABILITY = "reachability"
ALL_REDUCE = "all-reduce"
MAX_REASON_CHARACTERS = 2_000


def is_skipped(check: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(check.replace("_", "-"), pattern.replace("_", "-")) for pattern in patterns)


@dataclass(frozen=True)
class Finding(Message):
    status: Status
    reason: str
    remedy: str = ""
    check: str = ""
    observed: dict[str, float] = field(default_factory=dict)
    """What the check measured. Its later runs in this pod are given what its first run saw."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "reason", shorten(self.reason, MAX_REASON_CHARACTERS))


@dataclass(frozen=True)
class Checked(Message):
    """A pod's own findings. The first comes before its `Ready`."""

    failures: tuple[Finding, ...] = ()
    answers: int = 0
    """The last `CheckAgain` that has been carried out."""
    backend: Backend | None = None
    """With what the pod can all-reduce."""
    matmul_seconds: float | None = None


@dataclass(frozen=True)
class CheckAgain(Message):
    id: int
    thorough: bool


@dataclass(frozen=True)
class Listen(Message):
    """Asks for a fresh port, at which the pod greets whoever connects."""

    id: int
    assignment: PodAssignment


@dataclass(frozen=True)
class Peer:
    index: int
    address: str
    port: int


@dataclass(frozen=True)
class Dial(Message):
    id: int
    peers: tuple[Peer, ...]
    timeout: float


@dataclass(frozen=True)
class PrepareAllReduce(Message):
    """Asks for a process that can all-reduce with one other. Rank 0 answers with its store's port."""

    id: int
    assignment: PodAssignment
    rank: int
    backend: Backend


@dataclass(frozen=True)
class RunAllReduce(Message):
    id: int
    host: Peer


@dataclass(frozen=True)
class Probed(Message):
    """The answer to each request for a probe."""

    id: int
    port: int = 0
    unreachable: dict[str, str] = field(default_factory=dict)
    """Why, by the peer's index."""
    seconds: float = 0.0
    error: str = ""
    skipped: bool = False
    """The error says nothing about the pod's health."""


@dataclass(frozen=True)
class StopProbing(Message):
    id: int | None = None
    """If given, it is answered once the pod's processes are gone."""

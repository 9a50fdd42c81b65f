"""The lead's record in the blob store: who leads, what a successor must know, and how the term ended."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from ..protocol import diagnoses, wire
from ..protocol.failure import Failure
from ..protocol.messages import Verdict
from .restarts import Restarts
from .system_retries import Relaunches


@dataclass(frozen=True)
class Code:
    """The job's bundle, and the pod that was first to have it."""

    pod: str
    digest: str | None


@dataclass(frozen=True)
class Handover:
    """All that outlives a coordinator."""

    round: int = -1
    """The last that is known to have been opened."""
    free_round: int = 0
    """No round has this number or a higher one. A lead raises it ahead of need, so that no restart waits for it."""
    restarts: Restarts = field(default_factory=Restarts)
    interruption: Failure | None = None
    """What stopped the ranks, and is charged only if they start again among the same pods."""
    elapsed: float = 0.0
    code: Code | None = None
    absent: tuple[int, ...] = ()
    """The pods for which a successor need not wait."""
    relaunches: Relaunches = field(default_factory=Relaunches)


@dataclass(frozen=True)
class Succession:
    """What a new lead begins with."""

    term: int = 0
    handover: Handover = field(default_factory=Handover)
    loss: Failure | None = None
    """Why there is a new lead, if the last one gave no reason."""


@dataclass(frozen=True)
class LeadRecord(wire.Message):
    name: str
    incarnation: str
    token: str
    port: int
    addresses: tuple[str, ...]
    network: str
    beat: int = 0
    """Differs in every write of a term."""
    index: int = 0
    term: int = 0
    handover: Handover | None = None
    """None if the attempt can have no other lead. Otherwise the record changes only by conditional writes."""
    has_left: bool = False
    """The lead has given up its place, or had got SIGTERM when it stored its verdict."""
    verdict: Verdict | None = None

    @property
    def is_open(self) -> bool:
        return not self.has_left and self.verdict is None

    def may_replace(self, stored: LeadRecord) -> bool:
        """A lead renews or closes its own open record. A successor replaces only the very write that it has judged."""
        if self.token == stored.token:
            return stored.is_open and (self.beat > stored.beat or not self.is_open)
        is_final = stored.verdict is not None and not stored.verdict.is_provisional
        return (self.term, self.beat) == (stored.term + 1, stored.beat + 1) and not is_final

    def succession(self, how: str) -> Succession:
        """`how` says how the lead was lost, in case the record does not."""
        assert self.handover is not None
        reason = (self.verdict and self.verdict.failure) or self.handover.interruption
        handover = replace(self.handover, interruption=reason, absent=(*self.handover.absent, self.index))
        return Succession(self.term + 1, handover, None if reason else diagnoses.lead_lost(self.name, how))

"""What a pod tells the lead about the files of earlier rounds, and what the lead tells it to do with them."""

from __future__ import annotations

from dataclasses import dataclass

from ...protocol.wire import Message


@dataclass(frozen=True)
class Use:
    """The round read a leftover, or tested for it, as the last round had left it."""

    path: str
    written: float
    is_cache: bool = False
    """The round that wrote it read it too, or its folder is named as a cache."""
    continued: bool = False
    """The round has since written it again, or another of a like name."""


@dataclass(frozen=True)
class Mix:
    """The round added to a leftover, or gathered leftovers together with its own files."""

    path: str
    begun: float
    """When the old content began to be written."""
    alike: bool = True
    """The new content begins as the old did, numbers aside."""
    repeats: bool = False
    """All the old lines have been written again."""
    redone: bool = False
    """It repeats, and the pod has no newer leftover that could be a checkpoint."""
    is_movable: bool = True


@dataclass(frozen=True)
class Refusal:
    """A rank failed over a leftover."""

    path: str
    rank: int
    is_movable: bool = True


@dataclass(frozen=True)
class Findings(Message):
    """All that a pod knows so far. A pod without leftovers sends it empty."""

    round: int
    pod: str
    uses: tuple[Use, ...] = ()
    mixes: tuple[Mix, ...] = ()
    refusals: tuple[Refusal, ...] = ()
    has_untouched: bool = False
    """Whether there are leftovers from which the round may yet resume."""
    has_superseded: bool = False
    """Whether some of those have a like-named neighbour from this round."""
    has_unmovable: bool = False
    """Whether this round wrote a file that may not be moved, and could hold its progress."""
    answers: int = 0
    """The last `InspectLeftovers.number` that this takes into account."""


@dataclass(frozen=True)
class InspectLeftovers(Message):
    """Answered by `Findings`."""

    round: int
    number: int
    drop_superseded: bool = False


@dataclass(frozen=True)
class RoundResumes(Message):
    """The leftovers stay, so they need no more watching."""

    round: int


@dataclass(frozen=True)
class SetAside(Message):
    """Sent between rounds. Whatever was refused goes in any case."""

    round: int
    since: float | None = None
    """What was written from then on goes too, caches aside."""
    keep_new: bool = False
    """The round has saved its progress, so only what earlier rounds wrote goes."""

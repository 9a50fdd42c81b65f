"""A thread, a queue's feeder or a worker that failed while its rank lived on."""

from __future__ import annotations

import signal
from dataclasses import dataclass, replace

from ...protocol import wire
from ...protocol.failure import MAX_SUMMARY_CHARACTERS, shorten
from ...settings.values import format_duration
from ...system import memory_wording
from ...system.wording import how_it_ended

# By name: `explain` imports this on systems that lack some of them.
CRASHES = [each for each in signal.Signals if each.name[3:] in ("KILL", "SEGV", "BUS", "ILL", "ABRT", "FPE")]
_MAX_TRACE_CHARACTERS = 4000
_SAME_MOMENT = 3.0
# How long a rank may go on with what had been prefetched.
_LONGEST_BACKLOG = 600.0


@dataclass(frozen=True)
class SideFailure(wire.Message):
    subject: str
    """Such as "its thread 'loader'"."""
    event: str
    """Such as "raised KeyError: 7"."""
    location: str = ""
    trace: str = ""
    remedy: str = ""
    hands_over: bool = True
    """False for a thread that had no queue, event or the like, on which the rank could wait for it."""
    counts: str = ""
    """In its file, the rank's counts of collectives at the time."""
    went_on: bool = False
    """Whether the rank has made collectives since."""
    age: float | None = None
    """Seconds since it happened, if that is known."""

    def shortened(self) -> SideFailure:
        """And redacted, of the secrets that this process knows."""
        return replace(
            self,
            subject=shorten(self.subject, 200),
            event=shorten(self.event, MAX_SUMMARY_CHARACTERS // 2),
            location=shorten(self.location, MAX_SUMMARY_CHARACTERS),
            trace=shorten(self.trace, _MAX_TRACE_CHARACTERS),
        )

    def explains(self, *, still: float, quiet: float, awaits_helpers: bool) -> bool:
        """Whether it is why a rank has made no collective for `still` seconds, and done no work for `quiet`."""
        if self.age is None:
            return awaits_helpers
        if self.hands_over:
            return self.age <= still + (_LONGEST_BACKLOG if awaits_helpers else _SAME_MOMENT)
        return not self.went_on and self.age <= quiet + _SAME_MOMENT

    def as_note(self) -> str:
        when = f"{format_duration(round(self.age))} earlier" if self.age and self.age >= 1 else "Before that"
        return f"{when}, {self.subject} {self.event}" + (f", at {self.location}" if self.location else "")


def killed(subject: str, status: int) -> SideFailure:
    """`status` is negative for a signal."""
    remedy = memory_wording.for_a_kill() if status == -signal.SIGKILL else "see the rank's log for why."
    return SideFailure(subject, how_it_ended(status), remedy=remedy)

"""When a pod may exit with 0, so that Flyte sees the job's end.

Flyte goes by the job's newest condition, to the second, and a tie goes to the older one. While any pod of a PyTorchJob
is Terminating, the operator stamps `Restarting` anew at every pod's event, and after `Succeeded` it changes nothing.
So the first clean exit must have a second to itself, unless no pod is Terminating.
"""

from __future__ import annotations

import asyncio
from dataclasses import dataclass

from ...protocol.roster import Roster
from ...protocol.wire import Message
from ...settings.job import VERDICT_TIME
from ...settings.platform import Settings

# That second, and two for the kubelet and the operator to pass an event on.
QUIET_TIME = 3.0
# Pods that never stop coming and going must not keep a finished job.
LONGEST_WAIT_FOR_QUIET = 15.0
_MOST_TURNS = 10
_MISSED_BEATS = 3


@dataclass(frozen=True)
class AllPresent(Message):
    """Comes just before the verdict if no pod is Terminating. All pods may then exit together."""


@dataclass
class ExitTiming:
    sigterm_at: float | None = None
    verdict_at: float | None = None
    cleared: bool = False
    """Whether the lead has found that this pod's exit cannot tie with `Restarting`."""
    waiting: asyncio.Task[None] | None = None

    def due(self, settings: Settings, index: int) -> float:
        """For a pod that has the verdict and is not cleared. Pods take turns, since an exit is an event too."""
        assert self.verdict_at is not None
        if self.sigterm_at is None:
            return self.verdict_at + QUIET_TIME * (1 + min(index, _MOST_TURNS))
        return min(max(self.sigterm_at, self.verdict_at) + QUIET_TIME, self.last_moment(settings))

    def last_moment(self, settings: Settings) -> float:
        """Just inside the grace period."""
        if self.sigterm_at is None:
            return float("inf")
        return self.sigterm_at + settings.limits.shutdown + VERDICT_TIME - 1.5


def pod_states(roster: Roster) -> set[tuple[str, bool]]:
    """Changes with each event of a pod that the lead can see."""
    return {(member.hello.incarnation, member.leaving) for member in roster.members.values()}


def all_present(roster: Roster, settings: Settings, now: float) -> bool:
    since = now - _MISSED_BEATS * settings.beat_interval
    staying = [m for m in roster.hosts() if not m.leaving and (m is roster.lead or m.last_heard >= since)]
    return len(staying) == settings.job.pods

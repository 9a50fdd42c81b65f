"""A PyTorchJob: its workers are all alike, and the first clean exit ends it. Flyte must see that end.

Flyte goes by the job's newest condition, to the second, and a tie goes to the older one. While any pod of a PyTorchJob
is Terminating, the operator stamps `Restarting` anew at every pod's event, and after `Succeeded` it changes nothing.
So the first clean exit must have a second to itself, unless no pod is Terminating.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from ...agent.cluster import Cluster, pod_names
from ...agent.context import Pod
from ...agent.exit_timing import ExitTiming
from ...agent.identity import Identity
from ...protocol.roster import Roster
from ...protocol.wire import Message
from ...settings.platform import Settings
from .workers import not_in_a_job, worker_index

# That second, and two for the kubelet and the operator to pass an event on.
QUIET_TIME = 3.0
# Pods that never stop coming and going must not keep a finished job.
LONGEST_WAIT_FOR_QUIET = 15.0
_MOST_TURNS = 10
_MISSED_BEATS = 3
_POLL_INTERVAL = 0.05


@dataclass(frozen=True)
class AllPresent(Message):
    """Comes just before the verdict if no pod is Terminating. All pods may then exit together."""


class PyTorchJob(Cluster):
    is_one_pod = False
    any_pod_leads = True
    replaces_pods = True

    def __init__(self) -> None:
        self._cannot_tie = False

    def identify(self, environ: Mapping[str, str]) -> Identity:
        for name in pod_names(environ) if "PET_RDZV_ENDPOINT" in environ else ():
            if (index := worker_index(name)) is not None:
                return Identity(index, name, environ.get("NODE_NAME", ""))
        raise not_in_a_job("pytorch", environ)

    async def prepare_exit(self, pod: Pod, roster: Roster, tell_all: Callable[[Message], None]) -> None:
        """The lead sees the other pods' events, so it chooses the moment, and goes first."""
        began = changed = now = time.monotonic()
        states = _pod_states(roster)
        while not _all_present(roster, pod.settings, now):
            if (current := _pod_states(roster)) != states:
                states, changed = current, now
            if now >= min(
                changed + QUIET_TIME, began + LONGEST_WAIT_FOR_QUIET, pod.exit_timing.last_moment(pod.settings)
            ):
                break
            await asyncio.sleep(_POLL_INTERVAL)
            now = time.monotonic()
        else:
            tell_all(AllPresent())
        self._cannot_tie = True

    def from_lead(self, message: Message) -> None:
        self._cannot_tie |= isinstance(message, AllPresent)

    def time_to_exit(self, pod: Pod) -> float:
        return 0.0 if self._cannot_tie else turn(pod.exit_timing, pod.settings, pod.identity.index) - time.monotonic()


def turn(timing: ExitTiming, settings: Settings, index: int) -> float:
    """When a pod may exit whose exit could tie. Pods take turns, since an exit is an event too."""
    assert timing.verdict_at is not None
    if timing.sigterm_at is None:
        return timing.verdict_at + QUIET_TIME * (1 + min(index, _MOST_TURNS))
    return min(max(timing.sigterm_at, timing.verdict_at) + QUIET_TIME, timing.last_moment(settings))


def _pod_states(roster: Roster) -> set[tuple[str, bool]]:
    """Changes with each event of a pod that the lead can see."""
    return {(member.hello.incarnation, member.leaving) for member in roster.members.values()}


def _all_present(roster: Roster, settings: Settings, now: float) -> bool:
    since = now - _MISSED_BEATS * settings.beat_interval
    staying = [m for m in roster.hosts() if not m.leaving and (m is roster.lead or m.last_heard >= since)]
    return len(staying) == settings.job.pods

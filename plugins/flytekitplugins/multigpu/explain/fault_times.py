"""How long a faulty job can hold its pods. Time in which it makes progress, or is in a `slow_section`, comes on top."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ..coordinator.coordinator import KILL_TIMEOUT
from ..settings.job import VERDICT_TIME
from ..settings.platform import Settings


@dataclass(frozen=True)
class Deadline:
    fault: str
    noticed: float
    verdict: float
    """If the fault comes back after every restart."""


def deadlines(settings: Settings) -> list[Deadline]:
    limits, job, rounds = settings.limits, settings.job, settings.max_restarts + 1

    def stall(fault: str, limit: float, times: int) -> Deadline:
        return Deadline(fault, limit, math.inf if settings.report_only else times * (limit + limits.shutdown))

    found = [Deadline("a pod never gets ready", limits.startup, limits.startup)]
    if job.layout != "single":
        # Silence, the survivors' shutdown, and the wait for a replacement.
        wait = 2 * limits.node_lost + limits.shutdown
        found.append(Deadline("a pod is lost, and too few remain", limits.node_lost, wait))
    if job.launcher != "single":
        found.append(stall("a rank hangs while others wait", limits.hang, rounds))
        found.append(stall("ranks wait for one that works", limits.collective, 1))
    found.append(stall("nobody waits and nobody works", limits.idle, rounds))
    return [Deadline(each.fault, each.noticed, _within_total(each.verdict, settings)) for each in found]


def worst_case(settings: Settings) -> float:
    """Every round waits as long as it may for its pods, and then stalls in the way that takes longest to judge."""
    limits = settings.limits
    stalls = [limits.idle]
    if settings.job.launcher != "single":
        stalls += [limits.startup, limits.hang, limits.collective]
    stall = math.inf if settings.report_only else max(stalls)
    one_round = limits.startup + stall + limits.shutdown + KILL_TIMEOUT
    return _within_total((settings.max_restarts + 1) * one_round + VERDICT_TIME, settings)


def _within_total(seconds: float, settings: Settings) -> float:
    return min(seconds, settings.limits.total + settings.limits.shutdown + VERDICT_TIME)

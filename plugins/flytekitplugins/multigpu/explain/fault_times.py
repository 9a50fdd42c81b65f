"""How long a faulty job can hold its pods. Time in which it makes progress, or is in a `slow_section`, comes on top."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ..coordinator.coordinator import KILL_TIMEOUT
from ..hangs.core.wording import longest_stall
from ..settings.job import VERDICT_TIME
from ..settings.platform import Settings


@dataclass(frozen=True)
class FaultTime:
    fault: str
    noticed: float
    verdict: float
    """If the fault comes back after every restart."""


def fault_times(settings: Settings) -> list[FaultTime]:
    limits, job, rounds = settings.limits, settings.job, settings.max_restarts + 1

    def stall(fault: str, limit: float, times: int) -> FaultTime:
        return FaultTime(fault, limit, math.inf if settings.report_only else times * (limit + limits.shutdown))

    found = [FaultTime("a pod never gets ready", limits.startup, limits.startup)]
    if job.layout != "single":
        # Silence, the survivors' shutdown, and the wait for a replacement.
        wait = 2 * limits.node_lost + limits.shutdown
        found.append(FaultTime("a pod is lost, and too few remain", limits.node_lost, wait))
    if job.launcher != "single":
        found.append(stall("a rank hangs while others wait", limits.hang, rounds))
        found.append(stall("ranks wait for one that works", limits.collective, 1))
    found.append(stall("nobody waits and nobody works", limits.idle, rounds))
    return [FaultTime(each.fault, each.noticed, _within_total(each.verdict, settings)) for each in found]


def worst_case(settings: Settings) -> float:
    """Every round waits as long as it may for its pods, and then stalls in the way that takes longest to judge."""
    limits = settings.limits
    one_round = limits.startup + longest_stall(settings) + limits.shutdown + KILL_TIMEOUT
    return _within_total((settings.max_restarts + 1) * one_round + VERDICT_TIME, settings)


def _within_total(seconds: float, settings: Settings) -> float:
    return min(seconds, settings.limits.total + settings.limits.shutdown + VERDICT_TIME)

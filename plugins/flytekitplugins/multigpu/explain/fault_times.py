"""How long a faulty job can hold its pods. Time in which it makes progress, or is in a `slow_section`, comes on top."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ..coordinator.round_control import KILL_TIMEOUT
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
    timeouts, job, rounds = settings.timeouts, settings.job, settings.max_restarts + 1

    def stall(fault: str, timeout: float, times: int) -> FaultTime:
        return FaultTime(fault, timeout, math.inf if settings.report_only else times * (timeout + timeouts.shutdown))

    found = [FaultTime("a pod never gets ready", timeouts.startup, timeouts.startup)]
    if job.layout != "single":
        # Silence, the survivors' shutdown, and the wait for a replacement.
        wait = 2 * timeouts.node_lost + timeouts.shutdown
        found.append(FaultTime("a pod is lost, and too few remain", timeouts.node_lost, wait))
    if job.launcher != "single":
        found.append(stall("a rank hangs while others wait", timeouts.hang, rounds))
        found.append(stall("ranks wait for one that works", timeouts.collective, 1))
    found.append(stall("nobody waits and nobody works", timeouts.idle, rounds))
    return [FaultTime(each.fault, each.noticed, _within_total(each.verdict, settings)) for each in found]


def worst_case(settings: Settings) -> float:
    """Every round waits as long as it may for its pods, and then stalls in the way that takes longest to judge."""
    timeouts = settings.timeouts
    one_round = timeouts.startup + longest_stall(settings) + timeouts.shutdown + KILL_TIMEOUT
    if settings.job.layout != "single":  # The lead may be lost just before it would have judged.
        one_round += timeouts.node_lost
    return _within_total((settings.max_restarts + 1) * one_round + VERDICT_TIME, settings)


def _within_total(seconds: float, settings: Settings) -> float:
    return min(seconds, settings.timeouts.total + settings.timeouts.shutdown + VERDICT_TIME)

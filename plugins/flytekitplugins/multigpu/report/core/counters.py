"""A report's totals, through the Workload's statsd client."""

from __future__ import annotations

import re
from collections.abc import Mapping

from ...protocol.workload import workload
from .model import Report

_NEXT_ROUND = "next round"


def wanted() -> bool:
    return workload().has_statsd()


def warm_up() -> None:
    """So that the job's end does not wait for the SDK's import."""
    if wanted():
        workload().store_settings()


def send(report: Report, sent: Mapping[str, int]) -> dict[str, int]:
    """`sent` is what this returned for an earlier, provisional verdict of the attempt. Nothing is counted twice."""
    stats = workload().statsd(lambda *scope: ".".join(map(_safe, filter(None, (*scope, report.task, "multigpu")))))
    stats.incr(f"attempts.{report.outcome}")
    if report.verdict:
        stats.incr(f"verdicts.{_safe(report.verdict.code).replace('.', '_')}")
    for round in report.rounds:
        for name, seconds in (("detect", round.seconds_to_detect), ("recover", round.seconds_to_recover)):
            if seconds is not None and round.number >= sent.get(_NEXT_ROUND, 0):
                stats.timing(f"time_to_{name}", 1000 * seconds)
    totals = {
        **{f"faults.{_safe(code).replace('.', '_')}": count for code, count in report.faults.items()},
        "restarts": report.restarts,
        "checks_failed": sum(check.status == "fail" for pod in report.pods for check in pod.checks),
        "stragglers": sum(len(round.stragglers) for round in report.rounds),
        "would_have_killed": sum(event.kind == "would_have_killed" for event in report.events),
        **{f"gpu_seconds.{name}": int(seconds) for name, seconds in vars(report.gpu_seconds).items()},
    }
    for name, count in totals.items():
        if count > sent.get(name, 0):
            stats.incr(name, count - sent.get(name, 0))
    return {**totals, _NEXT_ROUND: report.rounds[-1].number + 1 if report.rounds else 0}


def _safe(name: str) -> str:
    return re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)

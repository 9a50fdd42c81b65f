"""What follows from a report's records: its verdict's evidence, and where the time went."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from .model import Cause, Event, PodRun, Report, Round, Usage


def concluded(report: Report, verdict: Cause | None) -> Report:
    """The report of an attempt that has ended, at `report.seconds`."""
    rounds, events = report.rounds, report.events
    if rounds and rounds[-1].ended is None:
        rounds = (*rounds[:-1], replace(rounds[-1], ended=report.seconds, cause=verdict))
    if verdict and rounds and (last := rounds[-1].cause) and last.summary == verdict.summary:
        evidence = last.culprits, last.waiters, last.stacks, last.last_output
        verdict = replace(verdict)
        verdict.culprits, verdict.waiters, verdict.stacks, verdict.last_output = evidence
    if not any(event.kind == "verdict" for event in events):
        events = (*events, verdict_event(report.seconds, verdict))
    outcome = replace(report, outcome="failed" if verdict else "succeeded", verdict=verdict)
    return with_totals(replace(outcome, rounds=rounds, events=events))


def verdict_event(time: float, verdict: Cause | None) -> Event:
    if verdict is None:
        return Event(time, "verdict", "The task succeeded: every rank finished.")
    return Event(time, "verdict", verdict.summary, verdict.pod, rank=verdict.rank, code=verdict.code)


def with_totals(report: Report) -> Report:
    rounds, newest = [], None
    for round, following in zip(report.rounds, (*report.rounds[1:], None), strict=False):
        round = replace(round)
        newest = newest if round.last_checkpoint is None else round.last_checkpoint
        if round.ended is not None and newest is not None:
            round.checkpoint_age = _rounded(max(0.0, round.ended - newest))
        if round.ended is not None and following:
            round.seconds_to_recover = _rounded((following.running or following.began) - round.ended - round.paused)
        rounds.append(round)
    gpu_seconds, rank_seconds = usage(report)
    return replace(report, rounds=tuple(rounds), gpu_seconds=gpu_seconds, rank_seconds=rank_seconds)


def usage(report: Report) -> tuple[Usage, Usage]:
    """In GPU seconds, and in rank seconds."""
    return (
        _usage(report, report.dropped.gpu_seconds, lambda round: round.gpus, lambda pod: len(pod.gpus)),
        _usage(report, report.dropped.rank_seconds, lambda round: round.world_size, lambda pod: pod.slots),
    )


def _usage(report: Report, dropped: Usage, in_round: Callable[[Round], int], in_pod: Callable[[PodRun], int]) -> Usage:
    useful, lost = dropped.useful, dropped.lost
    # From the end, because a checkpoint has kept work only if what came next resumed from it.
    carried, until = True, report.seconds
    for round in reversed(report.rounds):
        ended = until if round.ended is None else round.ended
        if round.cause is None and not round.grew:
            useful += (ended - round.began) * in_round(round)
            carried = round.resumed or (round.ended is None and not round.checkpoints)  # It may yet resume.
        else:
            kept = min(round.last_checkpoint or round.began, ended) - round.began if carried else 0.0
            useful += kept * in_round(round)
            lost += (until - round.began - kept - round.paused) * in_round(round)
            carried = carried and (round.resumed or not round.checkpoints)
        until = round.began
    held = sum(((report.seconds if pod.left is None else pod.left) - pod.joined) * in_pod(pod) for pod in report.pods)
    return Usage(_rounded(useful), _rounded(lost), _rounded(held + dropped.held))


def _rounded(seconds: float) -> float:
    return round(seconds, 3)

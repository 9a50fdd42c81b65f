"""Keeps a report's size within bounds, however many rounds and pods an attempt goes through."""

from __future__ import annotations

from dataclasses import astuple, replace

from ...protocol.failure import shorten
from . import accounts
from .model import Dropped, Report, Round, Usage

ROUNDS_IN_FULL = 5
MOST_ROUNDS = 200
MOST_FORMER_PODS = 200
_MOST_CODES = 100


def trimmed(report: Report) -> Report:
    """With the same totals. The records that stay are the same objects, and are changed in place."""
    for round in report.rounds[:-ROUNDS_IN_FULL]:
        if round.pods:
            _abridge(round)
    rounds = report.rounds[-MOST_ROUNDS:]
    latest = {pod.index: position for position, pod in enumerate(report.pods)}
    needed = {*latest.values(), *(position for round in rounds for position in round.pods)}
    former = [position for position, pod in enumerate(report.pods) if position not in needed and pod.left is not None]
    gone = set(former[:-MOST_FORMER_PODS])
    if not gone and len(rounds) == len(report.rounds):
        return report
    positions = {old: new for new, old in enumerate(each for each in range(len(report.pods)) if each not in gone)}
    for round in rounds:
        round.pods = tuple(positions[position] for position in round.pods)
    rest = replace(report, rounds=rounds, pods=tuple(report.pods[each] for each in positions), dropped=Dropped())
    gpu_seconds, rank_seconds = map(_minus, accounts.usage(report), accounts.usage(rest))
    faults = dict((report.faults - rest.faults).most_common(_MOST_CODES))
    count = report.dropped.rounds + len(report.rounds) - len(rounds)
    return replace(rest, dropped=Dropped(count, faults, gpu_seconds, rank_seconds))


def _abridge(round: Round) -> None:
    round.pods, round.finished, round.would_have_killed = (), (), None
    if cause := round.cause:
        brief = replace(cause, summary=shorten(cause.summary, 300), detail="", last_output="")
        round.cause = replace(brief, notes=(), culprits=(), waiters=(), stacks=())


def _minus(whole: Usage, part: Usage) -> Usage:
    return Usage(*(round(a - b, 3) for a, b in zip(astuple(whole), astuple(part), strict=True)))

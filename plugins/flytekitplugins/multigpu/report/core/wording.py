"""What the deck and the terminal both say."""

from __future__ import annotations

import collections

from ...protocol.failure import name_ranks, name_some
from ...settings.values import format_duration
from .model import Cause, Report, Round, Stack

_ROUTINE = ("pod_joined", "pod_ready", "round_running", "checkpoint_saved")
INCOMPLETE = "The lead was lost, so this report ends with what it had stored."


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def duration(seconds: float) -> str:
    if seconds < 600:
        return format_duration(max(0.0, seconds))
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"


def status(report: Report) -> str:
    return report.verdict.code if report.verdict else report.outcome.capitalize()


def sentence(report: Report) -> str:
    if report.verdict:
        return report.verdict.summary
    codes = name_some([*report.faults, *["to grow"] * any(round.grew for round in report.rounds)])
    restarts = f", after {count(report.restarts, 'restart')} in place ({codes})" if report.restarts else ""
    if report.outcome == "running":
        return f"There was no verdict yet {duration(report.seconds)} into the attempt{restarts}."
    return f"Every rank finished{restarts}."


def figures(report: Report) -> dict[str, str]:
    found = {"Duration": duration(report.seconds), "Pods": f"{len({pod.index for pod in report.pods}):,}"}
    if report.rounds:
        found |= {"Ranks": f"{report.rounds[-1].world_size:,}", "Restarts": f"{report.restarts:,}"}
        unit, usage = ("GPU", report.gpu_seconds) if report.gpu_seconds.held else ("rank", report.rank_seconds)
        found |= {f"Useful {unit} time": duration(usage.useful), f"Lost {unit} time": duration(usage.lost)}
    return found


def round_table(report: Report) -> list[list[str]]:
    """The first row is the heading."""

    def optional(seconds: float | None) -> str:
        return "-" if seconds is None else duration(seconds)

    rows = [["Round", "Ranks", "Ran for", "Began from", "End", "Detected in", "Recovered in", "Checkpoint age"]]
    for round in report.rounds[-50:]:
        ran = duration((report.seconds if round.ended is None else round.ended) - round.began)
        end = "to grow" if round.grew else "running" if round.ended is None else "finished"
        end = round.cause.code if round.cause else end
        times = map(optional, (round.seconds_to_detect, round.seconds_to_recover, round.checkpoint_age))
        rows.append([str(round.number), f"{round.world_size:,}", ran, _origin(round), end, *times])
    return rows


def _origin(round: Round) -> str:
    if not round.resumed:
        return "the start"
    return "a checkpoint" if round.resumed_step is None else f"step {round.resumed_step}"


def check_table(report: Report) -> list[list[str]]:
    """Pods with the same result share a row, and so do the checks that passed everywhere."""
    pods: dict[tuple[str, str, str], list[str]] = collections.defaultdict(list)
    for pod in report.pods:
        for check in pod.checks:
            pods[check.status, check.name, check.reason].append(pod.name)
    troubled = sorted(key for key in pods if key[0] in ("fail", "warn"))
    rows = [[status, name, name_some(pods[status, name, why], 3), why] for status, name, why in troubled[:30]]
    listed = {name for _, name, _ in troubled}
    for status in ("pass", "skipped"):
        if names := [name for each, name, _ in pods if each == status and name not in listed]:
            rows.append([status, ", ".join(names), "", ""])
            listed.update(names)
    return [["Result", "Check", "Pods", "Reason"], *rows]


def event_table(report: Report) -> list[list[str]]:
    notable = [event for event in report.events if event.kind not in _ROUTINE][-100:]
    return [["Time", "Event", ""], *([duration(e.time), e.kind.replace("_", " "), e.text] for e in notable)]


def focus(report: Report) -> tuple[Round | None, Cause | None]:
    """The round and the diagnosis that a reader wants first: the verdict's, or else the last trouble's."""
    last = report.rounds[-1] if report.rounds else None
    if report.verdict:
        is_its_cause = last and last.cause and last.cause.summary == report.verdict.summary
        return last if is_its_cause else None, report.verdict
    for round in reversed(report.rounds):
        if round.pods and (cause := round.cause or round.would_have_killed):
            return round, cause
    return last, None


def stack_title(stack: Stack) -> str:
    return f"Stack of {f'a {stack.child} of ' if stack.child else ''}{name_ranks(stack.ranks)}"


def detail(cause: Cause) -> str:
    """Without the parts that are shown on their own."""
    text = cause.detail.partition("\n\nStack of ")[0] if cause.stacks else cause.detail
    return (text.partition("Its last output:\n")[0] if cause.last_output else text).rstrip()

"""The deck's two pictures: a timeline of the pods, and a grid of a round's ranks."""

from __future__ import annotations

import collections

from ...protocol.steps import Step
from .markup import Html, join, tag
from .model import Cause, Event, PodRun, Report, Round
from .wording import count, duration

MOST_ROWS = 256
_OPEN_ROWS = 8
_LABELLED_RANKS = 64
_MOST_CELLS = 8192
_PHASES: dict[str, str] = {Step.FETCHING_CODE: "unpack", Step.CHECKING: "checks", Step.READY: "idle"}
_MARKED = ("fault", "check_failed", "pod_left_out", "pod_lost", "pod_preempted", "would_have_killed")
_TIMELINE_KEY = {
    "setup": "start-up",
    "unpack": "unpack",
    "checks": "checks",
    "idle": "waiting",
    "round": "round",
    "undone": "failed round",
    "mark": "fault",
}
_GRID_KEY = {
    "culprit": "culprit",
    "waiter": "waited for it",
    "slow": "straggler",
    "done": "finished",
    "other": "other",
}


def timeline(report: Report) -> Html:
    origin = min((pod.joined for pod in report.pods), default=0.0)
    span = max(report.seconds - origin, 0.001)
    rounds_of: dict[int, list[Round]] = collections.defaultdict(list)
    for round in report.rounds:
        for position in round.pods:
            rounds_of[position].append(round)
    marks: dict[str, list[Event]] = collections.defaultdict(list)
    for event in report.events:
        if event.kind in _MARKED:
            marks[event.pod].append(event)

    def bar(kind: str, began: float, ended: float, title: str, label: str = "") -> Html:
        style = f"left:{100 * (began - origin) / span:.2f}%;width:{100 * max(0.0, ended - began) / span:.2f}%"
        return tag(f"span.{kind}", label if ended - began > span / 10 else "", style=style, title=title)

    def row(position: int, pod: PodRun) -> Html:
        left = report.seconds if pod.left is None else pod.left
        bars = []
        for phase, ended in zip(pod.phases, [*(each.began for each in pod.phases[1:]), left], strict=False):
            kind = "idle" if pod.fate == "left_out" and ended == left else _PHASES.get(phase.name, "setup")
            bars.append(bar(kind, phase.began, ended, f"{phase.name}: {duration(ended - phase.began)}"))
        for round in rounds_of[position]:
            ended, name = min(left, report.seconds if round.ended is None else round.ended), f"round {round.number}"
            title = f"{name}: {duration(ended - round.began)}"
            bars.append(bar("undone" if round.cause else "round", round.began, ended, title, name))
        bars += [bar("mark", e.time, e.time, e.text) for e in marks[pod.name] if pod.joined <= e.time <= left + 0.01]
        label = tag("div.name", pod.name, tag("small", pod.node), title="\n".join([pod.name, *pod.gpus]))
        return tag("div.row", label, tag("div.track", *bars))

    slow = {straggler.pod for round in report.rounds for straggler in round.stragglers}
    blamed = report.verdict.pod if report.verdict else None

    def interest(entry: tuple[int, PodRun]) -> tuple[bool, bool, int]:
        name = entry[1].name
        is_crowded = len(report.pods) > _OPEN_ROWS
        return is_crowded and name != blamed, is_crowded and not (marks[name] or name in slow), entry[1].index

    rows = [row(*entry) for entry in sorted(enumerate(report.pods), key=interest)[:MOST_ROWS]]
    axis = tag("div.row", tag("div"), tag("div.axis", *(tag("span", duration(span * n / 4)) for n in range(5))))
    parts = [*rows[:_OPEN_ROWS], axis, _key(_TIMELINE_KEY)]
    if collapsed := rows[_OPEN_ROWS:]:
        parts.append(tag("details", tag("summary", count(len(collapsed), "more pod")), *collapsed, axis))
    if hidden := len(report.pods) - len(rows):
        parts.append(tag("p.note", f"The JSON report has {count(hidden, 'further pod')}."))
    return join(parts)


def grid(report: Report, round: Round, cause: Cause | None) -> Html:
    has_finished = round.ended is not None and not (round.cause or round.grew)
    states = dict.fromkeys(range(round.world_size) if has_finished else round.finished, "done")
    states |= dict.fromkeys(cause.waiters if cause else (), "waiter")
    states |= {straggler.rank: "slow" for straggler in round.stragglers}
    states |= dict.fromkeys(cause.culprits if cause else (), "culprit")
    assignments, labelled = report.assignments(round), round.world_size <= _LABELLED_RANKS
    if round.world_size > _MOST_CELLS:
        assignments.sort(
            key=lambda assignment: not any(states.get(rank) in ("culprit", "slow") for rank in assignment[1])
        )
    boxes, cells = [], 0
    for pod, ranks in assignments:
        if cells >= _MOST_CELLS:
            break
        cells += len(ranks)
        own = [tag(f"i.{states.get(r, 'other')}", str(r) if labelled else "", title=f"rank {r}") for r in ranks]
        boxes.append(tag("div.pod", tag("div.cells", *own), tag("small", pod.name) if labelled else "", title=pod.name))
    used = {*states.values(), *(["other"] if len(states) < round.world_size else [])}
    rest = (
        tag("p.note", f"{count(round.world_size - cells, 'more rank')} not shown.") if cells < round.world_size else ""
    )
    key = _key({kind: meaning for kind, meaning in _GRID_KEY.items() if kind in used})
    return join([tag("div.grid" if labelled else "div.grid.dense", *boxes), key, rest])


def _key(meanings: dict[str, str]) -> Html:
    return tag("div.key", *(tag("span", tag(f"b.{kind}"), meaning) for kind, meaning in meanings.items()))

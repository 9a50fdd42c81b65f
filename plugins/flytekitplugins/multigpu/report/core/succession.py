"""Joins what a new lead has recorded to the report that the lead before it stored. No I/O."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ...protocol.failure import Failure
from .model import Cause, Event, Phase, PodRun, Report, Round


@dataclass(frozen=True)
class Takeover:
    """Times are on the new lead's clock, on which its agent started at 0."""

    at: float
    last_contact: float | None = None
    """With an earlier lead. None in a pod that is new."""
    reason: Failure | None = None
    last_round: int = -1
    """The last that an earlier lead is known to have opened."""


def offset_of(own: Report, earlier: Report, takeover: Takeover) -> float:
    """The earlier report's time at which the new lead's agent started. A clock that is behind cannot turn time back."""
    return round(max(own.started - earlier.started, earlier.seconds - takeover.at), 3)


def joined(earlier: Report, own: Report, takeover: Takeover) -> Report:
    """Changes the records of both in place, since the new lead goes on filling in its own."""
    offset = offset_of(own, earlier, takeover)
    _shift(own, offset)
    is_new = takeover.last_contact is None
    ended = earlier.seconds if is_new else round(max(earlier.seconds, (takeover.last_contact or 0.0) + offset), 3)
    events = [event for event in earlier.events if event.kind != "verdict"]
    earlier = _with_last_round(earlier, takeover.last_round)
    events += _close(earlier, ended, takeover.reason)
    if earlier.rounds and is_new:
        earlier.rounds[-1].paused = round(earlier.rounds[-1].paused + max(0.0, offset - ended), 3)

    pods = list(earlier.pods)
    known = {(pod.index, pod.incarnation): position for position, pod in enumerate(pods)}
    positions = []
    for pod in own.pods:
        positions.append(position := known.get((pod.index, pod.incarnation), len(pods)))
        if position < len(pods):
            pod.joined = min(pod.joined, pods[position].joined)
            pod.slots, pod.gpus = pod.slots or pods[position].slots, pod.gpus or pods[position].gpus
        pods[position : position + 1] = [pod]
    for each in own.rounds:
        each.pods = tuple(positions[position] for position in each.pods)
    return replace(
        own,
        started=earlier.started,
        seconds=round(own.seconds + offset, 3),
        pods=tuple(pods),
        rounds=(*earlier.rounds, *own.rounds),
        events=tuple(sorted([*events, *own.events], key=lambda event: event.time)),
        events_dropped=earlier.events_dropped + own.events_dropped,
        dropped=earlier.dropped,
    )


def _with_last_round(earlier: Report, number: int) -> Report:
    """A lead that is lost as a round begins has not stored it. Its world is taken to be that of the round before."""
    last = earlier.rounds[-1] if earlier.rounds else None
    if last is None or last.ended is None or last.number >= number:
        return earlier
    return replace(earlier, rounds=(*earlier.rounds, Round(number, earlier.seconds, last.world_size, last.gpus, ())))


def _close(earlier: Report, ended: float, reason: Failure | None) -> list[Event]:
    """Each pod counts as gone until it reaches the new lead."""
    events = []
    is_preemption = reason is not None and reason.code == "Preempted"
    for pod in earlier.pods:
        if pod.left is None:
            pod.left = ended
            if pod.fate == "stayed":
                pod.fate = "preempted" if is_preemption else "lost"
                events += [_departure(pod, reason)] if reason and reason.pod == pod.name else []
    last = earlier.rounds[-1] if earlier.rounds else None
    if last and last.ended is None:
        last.ended = ended
        last.cause = cause = Cause.of(reason or Failure("NodeLost", "the job's lead was lost.", origin="system"))
        events.append(Event(ended, "fault", cause.summary, cause.pod, last.number, code=cause.code))
    return events


def _departure(pod: PodRun, reason: Failure) -> Event:
    return Event(pod.left or 0.0, "pod_lost" if pod.fate == "lost" else "pod_preempted", reason.summary, pod.name)


def _shift(report: Report, offset: float) -> None:
    def shift(record: object, *names: str) -> None:
        for name in names:
            if (time := getattr(record, name)) is not None:
                setattr(record, name, round(time + offset, 3))

    for pod in report.pods:
        shift(pod, "joined", "left")
        pod.phases = tuple(Phase(phase.name, round(phase.began + offset, 3)) for phase in pod.phases)
    for each in report.rounds:
        shift(each, "began", "running", "ended", "last_checkpoint")
    for event in report.events:
        shift(event, "time")

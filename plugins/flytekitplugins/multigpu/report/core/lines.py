"""Events as JSON lines."""

from __future__ import annotations

from .model import VERSION, Event, Report, dump

VARIABLE = "FLYTE_MULTIGPU_EVENTS"


def line(report: Report, event: Event) -> str:
    """With enough of the report to stand alone among other jobs' lines."""
    origin = {"multigpu_event": VERSION, "task": report.task, "execution": report.execution}
    fields = {**origin, "timestamp": round(report.started + event.time, 3), **vars(event)}
    return dump(fields, ensure_ascii=True) + "\n"

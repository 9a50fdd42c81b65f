"""The process that repeats the cheap checks, and listens for Xids, for as long as the pod lives."""

from __future__ import annotations

import time
from dataclasses import dataclass

from ...protocol import wire
from ...system import child
from ...system.wording import describe_error
from ..core.messages import Finding
from .base import Context
from .catalogue import XID
from .worker import run_built_in

INTERVAL = 5.0


@dataclass(frozen=True)
class Monitor(wire.Message):
    """Answered by `Monitoring` after each pass, and once by each warning or failure."""

    checks: tuple[str, ...]
    context: Context
    xids: bool


@dataclass(frozen=True)
class Monitoring(wire.Message):
    pass


def main(channel: child.Channel) -> None:
    request = channel.receive(Monitor)
    events = None
    if request.xids:
        try:
            from .xid import Events

            events = Events()
        except Exception as error:
            channel.send(Finding("warn", f"the driver's events cannot be heard: {describe_error(error)}", check=XID))
    reported: set[tuple[str, str]] = set()

    def report(finding: Finding, subject: str) -> None:
        if finding.status in ("warn", "fail") and (finding.status, subject) not in reported:
            reported.add((finding.status, subject))
            channel.send(finding)

    while True:
        channel.send(Monitoring())
        next_pass = time.monotonic() + INTERVAL
        while events and (left := next_pass - time.monotonic()) > 0:
            if event := events.wait(left):
                report(event, event.reason)
        time.sleep(max(0.0, next_pass - time.monotonic()))
        for name in request.checks:
            report(run_built_in(name, request.context), name)

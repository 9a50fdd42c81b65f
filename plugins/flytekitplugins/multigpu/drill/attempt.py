"""One attempt of a drill, followed through its events."""

from __future__ import annotations

import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ..report.core import lines, model
from ..report.core.model import EventKind
from ..tasks.local_job import LocalAgents

_POLL = 0.01


@dataclass(frozen=True)
class SeenEvent:
    timestamp: float
    kind: EventKind
    text: str
    pod: str
    code: str
    step: int | None


class DrillAttempt:
    def __init__(self, job: LocalAgents, prefix: Path, on_event: Callable[[SeenEvent], None]) -> None:
        self.prefix = prefix
        self.events: list[SeenEvent] = []
        self._job = job
        self._on_event = on_event
        self._file = prefix / "events.jsonl"
        self._read = 0
        self.agents: dict[int, int] = {}
        """Each pod's process id."""
        self._statuses: dict[int, Callable[[], int | None]] = {}

    def start(self, index: int, variables: dict[str, str], gpus_of: int) -> None:
        agent = self._job.start(index, {lines.VARIABLE: str(self._file), **variables}, gpus_of)
        self.agents[index], self._statuses[index] = agent.pid, agent.poll

    @property
    def is_over(self) -> bool:
        """As in a PyTorchJob, the first clean exit ends it."""
        statuses = [status() for status in self._statuses.values()]
        return 0 in statuses or None not in statuses

    def running(self) -> list[int]:
        """The process ids of the agents that have not exited."""
        return [self.agents[index] for index, status in self._statuses.items() if status() is None]

    def await_exit(self, index: int) -> None:
        while self._statuses[index]() is None:
            self._catch_up()
            time.sleep(_POLL)

    def wait_for(self, *kinds: EventKind, since: float = 0.0, timeout: float = float("inf")) -> SeenEvent | None:
        """The first such event from `since` on. None if the attempt, or the timeout, ends first."""
        deadline, looked_at = time.monotonic() + timeout, 0
        while True:
            is_over = self.is_over
            self._catch_up()
            for event in self.events[looked_at:]:
                if event.kind in kinds and event.timestamp >= since:
                    return event
            if is_over or time.monotonic() >= deadline:
                return None
            looked_at = len(self.events)
            time.sleep(_POLL)

    def stop(self) -> None:
        self._job.close()

    def report(self) -> model.Report | None:
        file = self.prefix / model.FILE_NAME
        return model.load(file.read_bytes()) if file.exists() else None

    def _catch_up(self) -> None:
        with self._file.open("ab+") as file:
            file.seek(self._read)
            while (line := file.readline()).endswith(b"\n"):
                self._read += len(line)
                fields = json.loads(line)
                self.events.append(SeenEvent(**{name: fields[name] for name in SeenEvent.__dataclass_fields__}))
                self._on_event(self.events[-1])

"""What the parts of one pod's agent share."""

from __future__ import annotations

import asyncio
import contextlib
import math
from collections.abc import Callable, Coroutine, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..protocol.steps import Step
from ..protocol.wire import Message
from ..settings.platform import Settings
from ..system.processes import ProcessTree
from ..system.spawner import Spawner
from .attempt_store import AttemptStore
from .cluster import Cluster
from .event_listener import EventListener
from .exit_timing import ExitTiming
from .identity import Identity
from .invocation import Invocation
from .storage_client import Storage


@dataclass
class Pod:
    settings: Settings
    invocation: Invocation
    cluster: Cluster
    identity: Identity
    directory: Path
    """Private to this run of the agent, and removed when it exits."""
    log_directory: Path
    tree: ProcessTree
    spawner: Spawner
    storage: Storage
    attempt_store: AttemptStore
    exit_code: asyncio.Future[int]
    listener: EventListener = field(default_factory=EventListener)
    exit_timing: ExitTiming = field(default_factory=ExitTiming)
    code_environment: dict[str, str] = field(default_factory=dict)
    """The variables with which a process finds the task's code."""
    code_needs_fresh_process: bool = False
    is_lead: bool = False
    rank_cpus: dict[int, tuple[int, ...]] = field(default_factory=dict)
    """To which CPUs each local rank is bound, if it is."""
    has_run: bool = False
    """Whether it has hosted ranks."""
    to_coordinator: Callable[[Message], None] | None = None
    leave_deadline: float = math.inf
    """When all work must have ended, once the pod has got SIGTERM. On the clock of `time.monotonic`."""
    unfinished_work: list[str] = field(default_factory=list)
    _tasks: set[asyncio.Task[Any]] = field(default_factory=set)
    _step: str = Step.STARTING

    @property
    def step(self) -> str:
        """What the pod is doing, for the errors and log lines of pods that wait for it."""
        return self._step

    @step.setter
    def step(self, step: str) -> None:
        self._step = step
        self.listener.stepped(step)

    def name_of(self, index: int) -> str:
        return self.cluster.name_of(index, self.identity)

    @contextlib.contextmanager
    def finishing(self, work: str) -> Iterator[None]:
        """Around work that outlasts the ranks and has its own bound. The job waits for it beyond `shutdown`."""
        self.unfinished_work.append(work)
        try:
            yield
        finally:
            self.unfinished_work.remove(work)

    def send(self, message: Message) -> None:
        """To the coordinator. Dropped while there is no connection, since losing that ends the pod's round anyway."""
        if self.to_coordinator:
            self.to_coordinator(message)

    def background(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        """An exception in `work` ends the agent: a part that died silently would leave the job hanging."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._on_done)
        return task

    def exit(self, code: int) -> None:
        if not self.exit_code.done():
            self.exit_code.set_result(code)

    def on_loop_error(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        """The same for an exception in a callback."""
        if "handle" in context and "exception" in context and not self.exit_code.done():
            self.exit_code.set_exception(context["exception"])
        else:
            loop.default_exception_handler(context)

    async def cancel_background(self) -> None:
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=2)

    def _on_done(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()) and not self.exit_code.done():
            self.exit_code.set_exception(error)

"""The agent's end of the process that keeps a pod's checkpoints in one round."""

from __future__ import annotations

import asyncio
import contextlib
import signal
import time
from collections.abc import Callable

from ...agent.context import Pod
from ...protocol.wire import Message
from ...settings.values import format_duration
from ...storage.connections import is_local
from ...storage.outage import OUTAGE_TIMEOUT
from ...system.logs import ProcessLog, log
from ...system.spawner import ChildProcess
from ..core import messages as c

_ENTRY = "flytekitplugins.multigpu.checkpoints.agent.worker"
# Ranks may use up `shutdown`. This much more still leaves a pod time to store the verdict.
_LAST_CHANCE = 2.0
_LOOK_INTERVAL = 0.2


class Standby:
    """The next round's process. A restart would otherwise wait for it to load the store's libraries and connect."""

    def __init__(self, pod: Pod) -> None:
        self._pod = pod
        self._worker: ChildProcess | None = None
        self._is_wanted = False

    def prepare(self, prefix: str) -> None:
        async def start() -> None:
            with contextlib.suppress(OSError):
                self._worker = await self._start()
                self._worker.link.send(c.StandBy(prefix))

        if not self._is_wanted and not is_local(prefix):
            self._is_wanted = True
            self._pod.background(start())

    async def take(self) -> ChildProcess:
        """That one, or else a new one. Raises OSError."""
        worker, self._worker = self._worker, None
        if worker:
            self._is_wanted = False
            if worker.process.status is None:
                return worker
            worker.link.close()
        return await self._start()

    async def _start(self) -> ChildProcess:
        return await self._pod.spawner.start(_ENTRY, "checkpoints", ProcessLog("multigpu"), lasting=True)


class CheckpointWorker:
    """The process starts with the first message, and again with the next if it dies."""

    def __init__(
        self,
        pod: Pod,
        order: c.KeepCheckpoints,
        standby: Standby,
        on_message: Callable[[Message], None],
        on_loss: Callable[[str], None],
    ) -> None:
        self._standby = standby
        self._pod = pod
        self._order = order
        self._on_message = on_message
        self._on_loss = on_loss
        self._worker: ChildProcess | None = None
        self._serving: asyncio.Task[None] | None = None
        self._unsent: list[Message] = []
        self._moved_at = 0.0

    @property
    def is_running(self) -> bool:
        return self._serving is not None

    def send(self, message: Message) -> None:
        if self._worker:
            self._worker.link.send(message)
            return
        self._unsent.append(message)
        self._serving = self._serving or self._pod.background(self._serve())

    async def finish(self, step: int) -> None:
        """Waits for as long as the upload moves, or the store may come back, or the pod has."""
        if (serving := self._serving) is None:
            return
        self.send(c.FinishUploads())
        self._moved_at = began = time.monotonic()
        with self._pod.finishing(f"uploading the checkpoint of step {step}"):
            while not serving.done():
                now = time.monotonic()
                if now >= max(self._pod.leave_deadline, began + _LAST_CHANCE):
                    reason = f"this pod is being taken away, and `shutdown` ({self._shutdown}) is over"
                elif now >= self._moved_at + OUTAGE_TIMEOUT:
                    reason = f"the blob store has taken nothing for {format_duration(OUTAGE_TIMEOUT)}"
                else:
                    await asyncio.wait([serving], timeout=_LOOK_INTERVAL)
                    continue
                log.warning(f"Giving up on the upload of step {step}: {reason}. The last complete checkpoint stands.")
                await self.stop()

    async def stop(self) -> None:
        if serving := self._serving:
            serving.cancel()
            await asyncio.wait([serving])
        self._worker = self._serving = None

    @property
    def _shutdown(self) -> str:
        return format_duration(self._pod.settings.timeouts.shutdown)

    async def _serve(self) -> None:
        trouble = "died"
        try:
            await self._run()
        except OSError as error:
            trouble = f"could not start ({error})"
        self._worker = self._serving = None
        self._unsent.clear()
        self._on_loss(f"The process that keeps the checkpoints of pod {self._pod.identity.name} {trouble}")

    async def _run(self) -> None:
        worker = await self._standby.take()
        try:
            self._worker, unsent, self._unsent = worker, self._unsent, []
            for message in (self._order, *unsent):
                worker.link.send(message)
            async for message in worker.link:
                if isinstance(message, c.WorkMoved):
                    self._moved_at = time.monotonic()
                self._on_message(message)
            if await worker.process.wait() != 0:
                log.warning(
                    "The process that keeps the checkpoints died, and any upload with it. The next save is safe."
                )
            await worker.output_tail()
        finally:
            worker.process.signal(signal.SIGKILL)
            worker.link.close()

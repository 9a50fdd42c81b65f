"""The agent's end of the GPU probe."""

from __future__ import annotations

import asyncio
import contextlib
import time

from ...agent.context import Pod
from ...system.logs import ProcessLog
from . import gpu_probe

_ANSWER_TIMEOUT = 20.0


class GpuActivity:
    def __init__(self, pod: Pod) -> None:
        self._pod = pod
        self._wanted = asyncio.Event()
        self._probing: asyncio.Task[None] | None = None
        self._busy = 0
        self._last = gpu_probe.GpusBusy()
        self._asked_at: float | None = None

    def busy(self) -> int:
        """How many GPUs worked at the last look. Asks for the next look, and never waits for it."""
        self._probing = self._probing or self._pod.background(self._probe())
        self._wanted.set()
        busy, self._busy = self._busy, 0
        return busy

    def unreadable(self, *, uses_cuda: bool) -> str:
        """Why a rank's work on a GPU would not show, if it would not."""
        if self._asked_at is not None and time.monotonic() - self._asked_at > _ANSWER_TIMEOUT:
            return "NVML does not answer"
        return self._last.unreadable or (self._last.absent if uses_cuda else "")

    async def _probe(self) -> None:
        with contextlib.suppress(OSError):
            output = ProcessLog("gpu probe", quiet=True)
            probe = await self._pod.spawner.start(gpu_probe.__name__, "gpu-probe", output, lasting=True)
            while not self._last.absent and await self._wanted.wait():
                self._wanted.clear()
                self._asked_at = time.monotonic()
                probe.link.send(gpu_probe.GpusBusy())
                if not isinstance(answer := await probe.link.receive(), gpu_probe.GpusBusy):
                    break
                self._busy, self._last, self._asked_at = answer.count, answer, None
            probe.link.close()
        if not self._last.absent:
            self._last, self._asked_at = gpu_probe.GpusBusy(unreadable="the process that asks NVML has ended"), None

"""The agent's end of the GPU probe."""

from __future__ import annotations

import asyncio
import contextlib

from ...pod.context import Pod
from ...pod.logs import ProcessLog, log
from . import gpu_probe


class GpuActivity:
    def __init__(self, pod: Pod) -> None:
        self._pod = pod
        self._wanted = asyncio.Event()
        self._probing: asyncio.Task[None] | None = None
        self._busy = 0

    def busy(self) -> int:
        """How many GPUs worked at the last look. Asks for the next look, and never waits for it."""
        self._probing = self._probing or self._pod.background(self._probe())
        self._wanted.set()
        busy, self._busy = self._busy, 0
        return busy

    async def _probe(self) -> None:
        with contextlib.suppress(OSError):
            output = ProcessLog("gpu probe", quiet=True)
            probe = await self._pod.spawner.start(gpu_probe.__name__, "gpu-probe", output, lasting=True)
            warned = False
            while await self._wanted.wait():
                self._wanted.clear()
                probe.link.send(gpu_probe.GpusBusy())
                if not isinstance(answer := await probe.link.receive(), gpu_probe.GpusBusy):
                    break
                self._busy = answer.count
                if answer.unreadable and not warned:
                    warned = True
                    log.warning(f"Cannot read a GPU's utilisation ({answer.unreadable}): only CPU and I/O show work.")
            probe.link.close()

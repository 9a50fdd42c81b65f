"""Makes a pod's warm server, and replaces it as more is learnt."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Collection

from ...agent.context import Pod
from ...protocol import wire
from ...protocol.failure import name_some
from ...system.logs import log
from ..core.messages import PROGRESS_FILE, Warm, Warmed
from .knowledge import Knowledge, libraries

_ENTRY = "flytekitplugins.multigpu.warming.server.main"
_MOST_TRIALS = 8


class Servers:
    def __init__(self, pod: Pod, knowledge: Knowledge) -> None:
        self._pod, self._knowledge = pod, knowledge
        self.expected: tuple[str, ...] = ()
        self.held: frozenset[str] = frozenset()
        """What the pod's warm server has loaded, while there is one."""
        self._told: set[str] = set()
        self.has_given_up = False

    async def renew(self, *, is_urgent: bool = False) -> None:
        """The server that exists goes on serving meanwhile."""
        spawner, began = self._pod.spawner, time.monotonic()
        for _ in range(_MOST_TRIALS):
            before = self.held if spawner.has_warm_server else frozenset()
            task_package = (self._pod.invocation.task_module or "").partition(".")[0]
            request = Warm(self._knowledge.plan(), self.expected, task_package, str(self._pod.directory), is_urgent)
            answer = await self._try(request)
            if answer.unsafe:
                return self._give_up(answer.unsafe)
            if not answer.left_out:
                self.held = frozenset(answer.modules)
                if not is_urgent:
                    self._tell(self.held - before, time.monotonic() - began)
                return None
            self._knowledge.left_out.update(answer.left_out)
        return self._give_up(f"{_MOST_TRIALS} tries in a row have each met a library that cannot be loaded ahead")

    async def _try(self, request: Warm) -> Warmed:
        progress, timeout = self._pod.directory / PROGRESS_FILE, self._pod.settings.timeouts.startup
        try:
            progress.unlink(missing_ok=True)
            answer = await asyncio.wait_for(self._pod.spawner.start_warm_server(_ENTRY, request), timeout)
        except asyncio.TimeoutError:
            how = "has outlasted `startup`"
        except (OSError, wire.BadMessage) as error:
            return Warmed((), str(error))
        else:
            if isinstance(answer, Warmed):
                return answer
            how = "ends its process"
        with contextlib.suppress(OSError):
            if module := progress.read_text().partition("\n")[0]:
                return Warmed((), left_out={module: f"{how} outside a rank"})
        return Warmed((), f"the warm server {how}")

    def _give_up(self, reason: str) -> None:
        self.has_given_up = True
        log.info(f"No more libraries are loaded ahead of a restart: {reason}.")

    def _tell(self, new: Collection[str], seconds: float) -> None:
        left_out = self._knowledge.left_out
        if packages := libraries(new) - self._told:
            self._told |= packages
            log.info(f"Loaded ahead of a restart, in {seconds:.1f} s: {name_some(sorted(packages))}")
        causes: dict[str, str] = {}
        for name, reason in left_out.items():
            if reason and f"-{name.partition('.')[0]}" not in self._told:
                causes.setdefault(name.partition(".")[0], f"{name} {reason}")
        if causes:
            self._told.update(f"-{package}" for package in causes)
            packages = libraries(left_out) | causes.keys()
            log.info(
                f"Each round imports {name_some(sorted(packages))} anew, in whole or in part. "
                f"On import, {'; '.join(causes.values())}."
            )

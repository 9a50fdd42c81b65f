"""Warns while there is time: at the memory limit Kubernetes kills the whole container, and the agent with it."""

from __future__ import annotations

from ...agent.service import Service
from ...protocol.workload import workload
from ...system import memory
from ...system.logs import log
from ...system.memory_wording import in_units

_WARN_FROM = 0.9
_WARN_AGAIN_AFTER = 0.8


class MemoryWarning(Service):
    _has_warned = False

    def beat(self) -> None:
        used, limit = memory.usage()
        if not limit or used < _WARN_AGAIN_AFTER * limit:
            self._has_warned = False
        elif used >= _WARN_FROM * limit and not self._has_warned:
            self._has_warned = True
            log.warning(
                f"Pod {self.pod.identity.name} is using {in_units(used)} of its {in_units(limit)} of memory. At the "
                "limit its whole container may be killed, with no further word. Raise the task's "
                f"`{workload().spelling.memory}`, or use fewer DataLoader workers."
            )

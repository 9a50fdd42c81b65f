"""In a warm rank: when the code first imports a loaded library, does to the process what its import would have."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable

from ..core.holdings import HOLDINGS, reachable, set_variables
from ..core.messages import StaleImport

# It takes the world group as a default argument, and so keeps it. A group that only DDP keeps is destroyed with the GIL
# held, which now and then deadlocks with Gloo's threads.
_KEEPS_THE_WORLD_GROUP = "torch.distributed.nn.functional"


class Checker:
    def __init__(self, on_write: Callable[[dict[str, str | None]], None]) -> None:
        self._on_write = on_write
        self._expected: dict[str, str | None] = dict(HOLDINGS.environment)
        self._unasked = {name: number for number, name in enumerate(HOLDINGS.loads)}
        self._world_group: object = None
        self.stale: StaleImport | None = None
        self.on_stale: Callable[[StaleImport], None] = lambda stale: None

    def imported(self, module: str) -> None:
        unasked, loads = self._unasked, HOLDINGS.loads
        if module not in unasked:
            return
        needed = reachable([module], lambda name: (each for each in loads[name].imports if each in unasked))
        if _KEEPS_THE_WORLD_GROUP in needed:
            self._world_group = sys.modules["torch.distributed"].group.WORLD
        for name in sorted(needed, key=lambda name: unasked.pop(name, 0)):
            load = loads[name]
            for variable in load.reads:
                if os.environ.get(variable) != self._expected.get(variable) and not self.stale:
                    self.stale = StaleImport(name, variable)
                    self.on_stale(self.stale)
            if load.writes:
                set_variables(load.writes)
                self._expected.update(load.writes)
                self._on_write(load.writes)

"""In a warm rank: when the code first imports a loaded library, does to the variables what its import would have."""

from __future__ import annotations

import os
from collections.abc import Callable

from ..core.holdings import HOLDINGS, reachable, set_variables
from ..core.messages import StaleImport


class Checker:
    def __init__(self, on_write: Callable[[dict[str, str | None]], None]) -> None:
        self._on_write = on_write
        self._expected: dict[str, str | None] = dict(HOLDINGS.environment)
        self._unasked = {name: number for number, name in enumerate(HOLDINGS.loads)}
        self.stale: StaleImport | None = None
        self.on_stale: Callable[[StaleImport], None] = lambda stale: None

    def imported(self, module: str) -> None:
        unasked, loads = self._unasked, HOLDINGS.loads
        if module not in unasked:
            return
        needed = reachable([module], lambda name: (each for each in loads[name].imports if each in unasked))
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

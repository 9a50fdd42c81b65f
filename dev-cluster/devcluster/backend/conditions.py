"""A Kubeflow job's conditions: how the operator stamps them, and which one Flyte goes by."""

import dataclasses
import time
from collections.abc import Callable
from typing import Literal

Kind = Literal["Created", "Running", "Restarting", "Suspended", "Succeeded", "Failed"]
_OPPOSITE = {"Running": "Restarting", "Restarting": "Running"}


@dataclasses.dataclass(frozen=True)
class Condition:
    kind: Kind
    at: float
    message: str = ""
    holds: bool = True


class Conditions:
    def __init__(self, clock: Callable[[], float] = time.time) -> None:
        self.clock = clock
        # No real pod starts within a second of its job, as ours do.
        self._listed = [Condition("Created", clock() - 1)]

    def __repr__(self) -> str:
        return repr(self._listed)

    def get(self, kind: Kind) -> Condition | None:
        return next((condition for condition in self._listed if condition.kind == kind and condition.holds), None)

    @property
    def end(self) -> Condition | None:
        """Once there is one, the operator stamps nothing more."""
        return self.get("Succeeded") or self.get("Failed")

    def stamp(self, kind: Kind, message: str = "") -> None:
        if self.get("Failed") or self.get(kind):
            return
        kept = [condition for condition in self._listed if condition.kind not in (kind, _OPPOSITE.get(kind))]
        self._listed = [*kept, Condition(kind, self.clock(), message)]
        if kind in ("Suspended", "Succeeded", "Failed"):
            self.clear("Running")

    def clear(self, kind: Kind) -> None:
        self._listed = [dataclasses.replace(c, holds=False) if c.kind == kind else c for c in self._listed]

    def current(self) -> Condition:
        """Kubernetes stores whole seconds. Of the newest, Flyte takes the first in the list."""
        return max((condition for condition in self._listed if condition.holds), key=lambda c: int(c.at))

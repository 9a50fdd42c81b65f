"""Tells when each module begins and ends loading, with no frame of its own in the import's tracebacks."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from ...system.compiling import never_compile

# Python sets this on a module's spec while the module runs, and asks for it whenever the module is imported again.
INITIALIZING = "_initializing"


class Observer:
    """A finder for `sys.meta_path`, which finds only what the others do."""

    def __init__(self) -> None:
        self._searching: set[tuple[int, str]] = set()
        observer = self

        class Observed(ModuleSpec):
            def __setattr__(self, name: str, value: Any) -> None:
                super().__setattr__(name, value)
                if name == INITIALIZING and value is True:
                    observer.began(self)
                elif name == INITIALIZING:
                    self.__class__ = ModuleSpec  # type: ignore[assignment]
                    observer.ended(self)
                    if self.name == "torch":
                        observer._hide_from_torch()

        self._observed = Observed
        self._hide_from_torch()

    def _hide_from_torch(self) -> None:
        never_compile(self._observed.__setattr__)
        never_compile(Observer.find_spec)

    def began(self, spec: ModuleSpec) -> None:
        """An extension's native initialisation has run by now."""

    def ended(self, spec: ModuleSpec) -> None:
        """The module is in `sys.modules`, unless it failed."""

    def install(self) -> None:
        sys.meta_path.insert(0, self)

    def remove(self) -> None:
        with contextlib.suppress(ValueError):
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if (search := (threading.get_ident(), name)) in self._searching:  # Another finder asks the others too.
            return None
        self._searching.add(search)
        try:
            finders = [each for each in sys.meta_path if hasattr(each, "find_spec")]
            later = finders[finders.index(self) + 1 :] if self in finders else []
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        finally:
            self._searching.discard(search)
        if type(spec) is ModuleSpec and INITIALIZING not in vars(spec):
            spec.__class__ = self._observed
        return spec

"""What a warm server has loaded. Its forks inherit this, and learn from it when their code first asks for a module."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec

from ...system.compiling import never_compile
from .loading import INITIALIZING


@dataclass
class Load:
    """One module's import."""

    spec: ModuleSpec
    imports: set[str] = field(default_factory=set)
    reads: set[str] = field(default_factory=set)
    writes: dict[str, str | None] = field(default_factory=dict)


class Holdings:
    def __init__(self) -> None:
        self.loads: dict[str, Load] = {}
        self.environment: dict[str, str] = {}
        """As it was before any of them."""
        self.on_import: Callable[[str], None] | None = None

    def add(self, loads: Mapping[str, Load]) -> None:
        self.loads.update(loads)
        for name, load in loads.items():
            setattr(load.spec, INITIALIZING, _Notice(name, load.spec))
        never_compile(_Notice.__bool__)


HOLDINGS = Holdings()


class _Notice:
    """Stands for False. Python tests it whenever the module is imported, so no other import pays for this."""

    def __init__(self, name: str, spec: ModuleSpec) -> None:
        self._name, self._spec = name, spec

    def __bool__(self) -> bool:
        if HOLDINGS.on_import:
            setattr(self._spec, INITIALIZING, False)
            HOLDINGS.on_import(self._name)
        return False


def set_variables(values: Mapping[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def differences(now: Mapping[str, str], before: Mapping[str, str]) -> set[str]:
    return {name for name, _ in now.items() ^ before.items()}


def reachable(starts: Iterable[str], following: Callable[[str], Iterable[str]]) -> set[str]:
    found = set(waiting := list(starts))
    while waiting:
        new = set(following(waiting.pop())) - found
        found |= new
        waiting += new
    return found

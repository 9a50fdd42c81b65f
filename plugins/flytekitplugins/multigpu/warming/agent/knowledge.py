"""What a pod has learnt of the job's imports. It grows with the modules, and not with the rounds."""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from ...early_variables.core import names
from ...protocol import wire
from ..core.messages import COMPARED, DIFFERS_BY_RANK, FAILED, USERS_OWN, Imported, Plan

# Code may make modules under names that never come again.
_MOST_MODULES = 20_000


class _Module(NamedTuple):
    digest: str
    changed: tuple[str, ...]
    set_by_imports: tuple[str, ...]


class Knowledge:
    def __init__(self) -> None:
        self._modules: dict[str, _Module] = {}
        self.rank_variables = {"RANK", "LOCAL_RANK", "WORLD_SIZE"}  # The rest are known once there are ranks.
        self.left_out: dict[str, str] = {}
        self.has_libraries = False
        """Whether the task has imported any itself. What the SDK imports for every task is quick."""
        self.news: set[str] = set()
        """The modules of which something was learnt, since the reader last emptied this."""

    def learn(self, imported: Imported) -> None:
        for name, digest in itertools.islice(imported.digests.items(), 1):  # The rest are its dependencies.
            self.has_libraries |= digest != USERS_OWN and bool(libraries([name]))
        for name, digest in imported.digests.items():
            new = _Module(digest, imported.changed, imported.set_by_imports)
            if (old := self._modules.get(name)) and old != new:
                digests = {old.digest, digest}
                agreed = digest if len(digests) == 1 else DIFFERS_BY_RANK
                new = _Module(
                    next((each for each in (USERS_OWN, COMPARED) if each in digests), agreed),
                    _union(old.changed, new.changed),
                    _union(old.set_by_imports, new.set_by_imports),
                )
            if new != old and (old or len(self._modules) < _MOST_MODULES):
                self._modules[name] = new
                self.news.add(name)

    def adopt(self, plan: Plan) -> None:
        """Another pod's."""
        for imported in plan.imports:
            self.learn(imported)
        self.rank_variables.update(plan.rank_variables)
        self.news.update(plan.left_out.keys() - self.left_out.keys())
        self.left_out.update(plan.left_out)

    def is_wanted(self, name: str) -> bool:
        return (
            name in self._modules
            and self._modules[name].digest not in (USERS_OWN, FAILED)
            and name not in self.left_out
        )

    def torch_had_the_pods_variables(self) -> bool:
        """Whether a rank that was no fork has imported it, and its code had set nothing that torch or NumPy reads."""
        modules = filter(None, map(self._modules.get, names.LIBRARIES))
        return "torch" in self._modules and not any(names.is_early(name) for each in modules for name in each.changed)

    def plan(self) -> Plan:
        return self._as_plan(self._modules)

    def plan_for_others(self, held: Collection[str]) -> Plan:
        """Only what this pod has judged. `held` is what its warm server has loaded."""
        judged = {
            name: module._replace(digest=COMPARED) if name in held else module
            for name, module in self._modules.items()
            if name in held or not self.is_wanted(name)
        }
        return self._as_plan(judged)

    def _as_plan(self, modules: dict[str, _Module]) -> Plan:
        runs = itertools.groupby(modules.items(), key=lambda item: item[1][1:])
        imports = tuple(Imported({name: module.digest for name, module in run}, *changes) for changes, run in runs)
        return Plan(imports, tuple(sorted(self.rank_variables)), dict(self.left_out))


def libraries(modules: Iterable[str]) -> set[str]:
    """Their top-level packages, without Python's, the SDK's and private ones."""
    packages = {name.partition(".")[0] for name in modules} - sys.stdlib_module_names
    return {name for name in packages if not name.startswith(("_", "flyte"))}


def _union(*parts: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(set().union(*parts)))


class RecordReader:
    """Follows one rank's file."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._offset = 0

    def read(self, knowledge: Knowledge) -> bool:
        """Whether the rank is importing, or has been since the last call."""
        try:
            with self._file.open("rb") as file:
                file.seek(self._offset)
                data = file.read()
        except OSError:
            return False
        for line in data.split(b"\n")[:-1]:
            self._offset += len(line) + 1
            with contextlib.suppress(wire.BadMessage):  # As on a disk that was full.
                knowledge.learn(wire.decode_as(Imported, line))
        return bool(data)

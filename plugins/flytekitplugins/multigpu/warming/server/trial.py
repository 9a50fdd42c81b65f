"""Imports what the ranks did, and finds the modules that a forked rank must not find loaded."""

from __future__ import annotations

import builtins
import collections
import contextlib
import importlib
import importlib.util
import os
import shutil
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from ..core import digests
from ..core.holdings import HOLDINGS, Load, differences, reachable
from ..core.loading import Observer
from ..core.messages import COMPARED, DIFFERS_BY_RANK, FAILED, USERS_OWN, Plan
from . import effects, reads

# Up to 2.8 it makes a folder that only torch's `RemoteModule` uses, and `torch._dynamo` imports it.
_MAY_MAKE_A_FOLDER = "torch.distributed.nn.jit.instantiator"


class _Refused(BaseException):
    """Passes a library's `except Exception`, since it would otherwise go on as if the module were not installed."""


class Trial(Observer):
    def __init__(self, plan: Plan, own_packages: Collection[str], on_module: Callable[[str], None]) -> None:
        super().__init__()
        self._plan, self._own_packages, self._on_module = plan, own_packages, on_module
        self._seen = {name: each for each in plan.imports for name in each.digests}
        self._stack: list[str] = []
        self._began_with: dict[str, dict[str, object]] = {}
        self._obstacles: dict[str, str] = {}
        self._temporary: dict[str, list[str]] = collections.defaultdict(list)
        self._is_trusting = self._is_own_work = False
        self.loads: dict[str, Load] = {}

    def run(self, expected: Sequence[str]) -> dict[str, str]:
        """Returns what to leave out as well. Unless that is nothing, this process is of no further use."""
        self._state, self._environment = effects.state(), dict(vars(os.environ)["_data"])
        self.install()
        with (
            reads.watching(self._read),
            effects.watching_calls(self._blame, lambda path: self._temporary[self._current].append(path)),
            effects.replaced(builtins, "__import__", self._import_statement),
        ):
            for self._is_trusting, names in ((True, expected), (False, self._seen)):  # noqa: B020
                for name in names:
                    self._import(name)
        self.remove()
        self._link_to_writers()
        return self._with_importers()

    def remove_temporary_files(self) -> None:
        for path in (path for paths in self._temporary.values() for path in paths):
            shutil.rmtree(path, ignore_errors=True)
            with contextlib.suppress(OSError):
                os.unlink(path)

    def _import(self, name: str) -> None:
        parts = name.split(".")
        family = [".".join(parts[: length + 1]) for length in range(len(parts))]
        if name in sys.modules or any(self._is_barred(each) or self._digest(each) == FAILED for each in family):
            return
        try:
            importlib.import_module(name)
        except _Refused:
            self._obstacles.setdefault(name, "")
        except BaseException as error:
            self._obstacles.setdefault(
                name, "" if name in self.loads else f"raises {type(error).__name__} outside a rank"
            )

    def _digest(self, name: str) -> str | None:
        return self._seen[name].digests[name] if name in self._seen else None

    def _is_own(self, name: str) -> bool:
        return self._digest(name) == USERS_OWN or name.partition(".")[0] in self._own_packages

    def _is_barred(self, name: str) -> bool:
        """One that has only now been found unfit stays loaded, so that this trial also judges its importers."""
        is_gone = name in self._obstacles and name not in sys.modules
        return is_gone or name in self._plan.left_out or self._is_own(name)

    @property
    def _current(self) -> str:
        return self._stack[-1] if self._stack else ""

    def _blame(self, reason: str) -> None:
        if self._stack and not self._obstacles.get(self._current):
            self._obstacles[self._current] = reason

    def _read(self, name: str) -> None:
        if self._stack and not self._is_own_work:
            self.loads[self._current].reads.add(name)

    def _needs(self, name: str) -> None:
        if self._stack:
            self.loads[self._current].imports.add(name)
            if self._is_own(name):
                self._blame(f"imports your {name}")

    def _import_statement(
        self, original: Any, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        with contextlib.suppress(ImportError):
            whole = importlib.util.resolve_name("." * level + name, (globals or {}).get("__package__"))
            for each in (whole, *(f"{whole}.{item}" for item in fromlist or ())):
                if each in sys.modules:
                    self._needs(each)
        return original(name, globals, locals, fromlist, level)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = super().find_spec(name, path, target)
        if self._is_own(name):
            self._needs(name)
            raise _Refused
        return spec

    def began(self, spec: ModuleSpec) -> None:
        name, importer = spec.name, self._current
        self._needs(name)
        is_unknown = name not in self._seen and name.partition(".")[0] not in sys.stdlib_module_names
        if digests.is_users(spec):
            self._blame(f"imports your {name}")
        elif is_unknown and not self._is_trusting:
            self._blame(f"imports {name}, which no rank did")
        if digests.is_users(spec) or self._is_barred(name) or (is_unknown and not self._is_trusting):
            self._blame("")
            raise _Refused
        self.loads[name] = Load(spec, {name.rpartition(".")[0]})
        self._note_writes(importer)
        # An extension has run by now, so what came after the last look may be its work.
        before, self._state = self._state, effects.state()
        self._began_with[name] = before if reads.is_native(spec) else self._state
        self._stack.append(name)
        self._on_module(name)

    def ended(self, spec: ModuleSpec) -> None:
        self._is_own_work, load = True, self.loads[spec.name]
        self._note_writes(spec.name)
        before, self._state = self._began_with.pop(spec.name), effects.state()
        if isinstance(sys.exc_info()[1], _Refused) or not load.imports.isdisjoint(self._obstacles):
            self._blame("")
        elif effect := next((each for each in before if self._state.get(each, before[each]) != before[each]), ""):
            self._blame(effect)
        elif spec.name not in self._obstacles and (reason := self._judge(load)):
            self._blame(reason)
        self._is_own_work = False
        self._stack.pop()
        self._on_module(self._current)

    def _note_writes(self, module: str) -> None:
        """It has made those since the last call."""
        if module and (raw := vars(os.environ)["_data"]) != self._environment:
            names, self._environment = differences(raw, self._environment), dict(raw)
            self.loads[module].writes.update({os.fsdecode(n): os.fsdecode(raw[n]) if n in raw else None for n in names})

    def _judge(self, load: Load) -> str:
        name, has_read_all = load.spec.name, reads.ALL in load.reads
        changed = set(self._seen[name].changed) if name in self._seen else set()
        of_rank = {reads.ARGUMENTS, *self._plan.rank_variables}
        load.reads |= reads.unseen(load.spec, changed - of_rank, has_read_all=has_read_all)
        if names := load.reads & of_rank:
            return f"reads {', '.join(sorted(names))}"
        if names := load.reads & changed:
            return f"reads {', '.join(sorted(names))}, which the task's code sets first"
        if name != _MAY_MAKE_A_FOLDER and any(map(os.path.exists, self._temporary.get(name, ()))):
            return "makes a temporary file"
        if name in self._seen and (theirs := self._digest(name)) != (ours := digests.digest(load.spec)):
            if ours == FAILED:
                return f"raises {type(sys.exc_info()[1]).__name__} outside a rank"
            if theirs == DIFFERS_BY_RANK or not (theirs == COMPARED or _minds_forks(load.spec)):
                return "holds other values than in a rank"
        return ""

    def _link_to_writers(self) -> None:
        """A module that reads what another library has set needs that library."""
        loads = {**HOLDINGS.loads, **self.loads}
        writers = {variable: name for name, load in loads.items() for variable in load.writes}
        for name, load in self.loads.items():
            for variable in load.reads.intersection(self._seen[name].set_by_imports if name in self._seen else ()):
                if variable in writers:
                    load.imports.add(writers[variable])
                else:
                    self._obstacles.setdefault(name, f"reads {variable}, which another library sets first")

    def _with_importers(self) -> dict[str, str]:
        importers: Mapping[str, list[str]] = collections.defaultdict(list)
        for name, load in self.loads.items():
            for imported in load.imports:
                importers[imported].append(name)
        return {**dict.fromkeys(reachable(self._obstacles, importers.__getitem__), ""), **self._obstacles}


def _minds_forks(spec: ModuleSpec) -> bool:
    """Such a module renews in each fork what belongs to a process."""
    with contextlib.suppress(OSError), open(spec.origin or "", "rb") as file:
        return b"register_at_fork" in file.read()
    return False

"""Keeps a script from tripping over what the task, or a script before it, has left in the process.

What a script leaves stays for the task to use, such as its process group and its modules, until the next script starts.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib
import logging
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import BuiltinImporter, FrozenImporter, PathFinder
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from ..system import frames


class _State(NamedTuple):
    """Something that a library allows once in a process, or would hand on to the next script."""

    module: str
    read: Callable[[Any], object]
    """Gives a false value if there is none, and else one that tells it from another."""
    reset: Callable[[Any], object]


def _reset_accelerate(state: Any) -> None:
    state.AcceleratorState._reset_state(reset_partial_state=True)
    state.GradientState._reset_state()


def _let_resolvers_be_replaced(omegaconf: Any) -> None:
    """Removing them would lose those that a library has registered on import."""
    register = functools.partial(omegaconf.OmegaConf.register_new_resolver, replace=True)
    omegaconf.OmegaConf.register_new_resolver = staticmethod(register)


_STATES = (
    _State("wandb", lambda wandb: wandb.run and wandb.run.id, lambda wandb: wandb.finish()),
    _State("mlflow", lambda mlflow: (run := mlflow.active_run()) and run.info.run_id, lambda mlflow: mlflow.end_run()),
    _State("accelerate.state", lambda state: bool(state.PartialState._shared_state), _reset_accelerate),
    _State(
        "torch.distributed",
        lambda distributed: distributed.is_available() and distributed.is_initialized() and id(distributed.group.WORLD),
        lambda distributed: distributed.destroy_process_group(),
    ),
    _State("omegaconf", lambda module: len(module.basecontainer.BaseContainer._resolvers), _let_resolvers_be_replaced),
)
_undo = contextlib.ExitStack()


@contextlib.contextmanager
def from_other_scripts(main: ModuleType, directory: str) -> Iterator[None]:
    """`main` will hold the script's globals, and `directory` will be first on its import path."""
    _undo.close()
    importlib.invalidate_caches()
    packages = _shadowed_by(directory)
    hidden = _take_out(packages)
    modules, variables, states = set(sys.modules), dict(os.environ), [_read(state) for state in _STATES]
    root = logging.getLogger()
    handlers, level = list(root.handlers), root.level
    # Any earlier use of multiprocessing fixes the start method, which a script may set only once.
    start_method = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method(None, force=True)
    try:
        yield
    finally:
        multiprocessing.set_start_method(start_method, force=True)
        _take_out(packages)
        own = {name: module for name, module in sys.modules.copy().items() if name not in modules and _is_own(module)}
        sys.modules.update(hidden)
        _undo.callback(_free, main)
        _undo.callback(_unload, own)
        _undo.callback(root.setLevel, level)
        for handler in set(root.handlers).difference(handlers):  # With one, `basicConfig` does nothing.
            _undo.callback(root.removeHandler, handler)
        for name in {name for name, _ in os.environ.items() ^ variables.items()}:
            _undo.callback(_put_back, name, os.environ.get(name), variables.get(name))
        for state, before in zip(_STATES, states, strict=True):
            if (left := _read(state)) and left != before:
                _undo.callback(_reset, state, left)


def _read(state: _State) -> object:
    module = sys.modules.get(state.module)
    # A folder or a stand-in may have a library's name, as the `wandb` that Weights & Biases writes to does.
    with contextlib.suppress(AttributeError):
        return module and state.read(module)
    return None


def _reset(state: _State, left: object) -> None:
    if _read(state) == left:  # Or the task has replaced it since.
        state.reset(sys.modules[state.module])


def _free(main: ModuleType) -> None:
    """Its model and its data, since the next script needs the memory. Its classes stay, for its pickles."""
    for name, value in list(vars(main).items()):
        if not name.startswith("__") and not issubclass(type(value), type | FunctionType | ModuleType):
            del vars(main)[name]
    gc.collect()


def _put_back(name: str, left: str | None, before: str | None) -> None:
    if os.environ.get(name) != left:  # The task has set it since.
        return
    if before is None:
        del os.environ[name]
    else:
        os.environ[name] = before


def _shadowed_by(directory: str) -> set[str]:
    """The loaded top-level modules in whose place a new process would find the directory's."""
    try:
        entries = {entry.partition(".")[0] for entry in os.listdir(directory)}
    except OSError:
        return set()
    packages = set()
    for name in entries & sys.modules.keys() - {"__main__"}:
        spec, place = PathFinder.find_spec(name, [directory]), _place_of(sys.modules[name])
        if not spec or BuiltinImporter.find_spec(name) or FrozenImporter.find_spec(name):
            continue
        if spec.origin and os.path.realpath(spec.origin) != os.path.realpath(place):
            packages.add(name)
    return packages


def _take_out(packages: set[str]) -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in sys.modules.copy() if name.partition(".")[0] in packages}


def _place_of(module: ModuleType) -> str:
    """Empty for a module without a file. Asks no lazy module to load itself."""
    return str(_names_in(module).get("__file__") or "")


def _names_in(module: ModuleType) -> dict[str, Any]:
    try:
        return dict(object.__getattribute__(module, "__dict__"))
    except AttributeError:  # Any object can be put among the modules.
        return {}


def _is_own(module: ModuleType) -> bool:
    """The user's Python files, which often parse `sys.argv` as they are imported, and the folders that hold them."""
    if place := _place_of(module):
        return place.endswith(".py") and os.path.isabs(place) and frames.ownership(place) == 2
    folders = getattr(_names_in(module).get("__path__"), "_path", ())
    return bool(folders) and all(os.path.isabs(each) and frames.ownership(f"{each}/") == 2 for each in folders)


def _unload(modules: dict[str, ModuleType]) -> None:
    for name, module in modules.items():
        if sys.modules.get(name) is module:
            del sys.modules[name]
            # Or `from package import module` would still find it.
            package, _, last = name.rpartition(".")
            if package in sys.modules and _names_in(sys.modules[package]).get(last) is module:
                delattr(sys.modules[package], last)

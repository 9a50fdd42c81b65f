"""How the ranks of a local run get the task: from memory in a fork, else by import or by pickle."""

from __future__ import annotations

import contextlib
import importlib
import io
import linecache
import marshal
import pickle
import sys
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import cloudpickle

# flytekit takes an instance, and Flyte 2 a class.
RESOLVER = f"{__name__}.resolver"
RESOLVER_CLASS = f"{__name__}.Resolver"

_held: dict[str, Any] = {}


class _SourceKeepingPickler(cloudpickle.Pickler):
    """cloudpickle drops file names, and a notebook's cells are in no file. An error should still show its line."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.sources: dict[str, list[str]] = {}

    def reducer_override(self, value: object) -> Any:
        if not isinstance(value, types.CodeType):
            return super().reducer_override(value)
        self.sources[value.co_filename] = linecache.getlines(value.co_filename)
        return marshal.loads, (marshal.dumps(value),)


@contextlib.contextmanager
def held(task: Any, file: Path) -> Iterator[None]:
    """A fork that is made inside the block gets the very same task in place of `file`."""
    _held[str(file)] = task
    try:
        yield
    finally:
        del _held[str(file)]


def save(task: Any, function: Callable[..., Any], file: Path) -> None:
    """Raises ValueError for a task that can be neither imported nor pickled."""
    module_name, name = function.__module__, function.__name__
    module = sys.modules.get(module_name)
    root = _import_root(module_name, getattr(module, "__file__", None))
    path = [*sys.path, *([root] if root else [])]
    if root and getattr(module, name, None) is task:
        file.write_bytes(pickle.dumps((path, {}, (module_name, name))))
        return
    try:
        pickler = _SourceKeepingPickler(pickled := io.BytesIO())
        pickler.dump(task)
        file.write_bytes(pickle.dumps((path, pickler.sources, pickled.getvalue())))
    except Exception as error:
        raise ValueError(
            f"{task.name} is not in a module that its ranks could import, and cannot be pickled for them: {error}. "
            "Create that object inside the task, or move the task to a module"
        ) from error


def _import_root(module_name: str, file: str | None) -> str | None:
    """Where the module can be imported from under its name. `pyflyte run` has that on the path only briefly."""
    if module_name == "__main__" or file is None:
        return None
    location = Path(file).absolute().with_suffix("")
    parts = location.parent.parts if location.name == "__init__" else location.parts
    names = tuple(module_name.split("."))
    return str(Path(*parts[: -len(names)])) if parts[-len(names) :] == names else None


class Resolver:
    def load_task(self, loader_args: list[str]) -> Any:
        if loader_args[0] in _held:
            return _held[loader_args[0]]
        # The caller wrote this file, in a directory that only the same user can read.
        path, sources, task = pickle.loads(Path(loader_args[0]).read_bytes())
        for name, lines in sources.items():
            linecache.cache[name] = (len(lines), None, lines, name)
        sys.path[:] = dict.fromkeys([*path, *sys.path])
        if isinstance(task, bytes):
            return pickle.loads(task)
        module_name, name = task
        return getattr(importlib.import_module(module_name), name)


resolver = Resolver()

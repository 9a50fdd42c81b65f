"""Finds the code that `run_script` or `run_module` names."""

from __future__ import annotations

import importlib
import importlib.util
import inspect
import os
import sys
import types
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from typing import Any

from ..protocol.workload import workload

_COPY_ALL = (
    "If it is missing from the bundle, register with `--copy all`: by default, `pyflyte run` copies only the modules "
    "that the task's file imports. Files that .gitignore, .dockerignore or .flyteignore name are left out in any case. "
    "On Flyte 2 the option is `--copy-style all`."
)


def search_directories(caller: Mapping[str, Any]) -> list[Path]:
    """Beside the task's file, the bundle's root, and the working directory. `caller` stands in outside a task."""
    task = workload().running_function()
    names = getattr(inspect.unwrap(task), "__globals__", caller) if task else caller
    directories = []
    if file := names.get("__file__"):
        # A module is named by its path from the bundle's root.
        package = names.get("__package__") or ""
        folders = Path(os.path.abspath(file)).parents
        directories = [folders[0], *folders[len(package.split(".")) if package else 0 :][:1]]
    return list(dict.fromkeys([*directories, Path.cwd()]))


def find_script(path: str, directories: Sequence[Path]) -> Path:
    """The absolute path of a file, or of a folder that has a `__main__.py`."""
    candidates = list(dict.fromkeys(directory / os.path.expanduser(path) for directory in directories))
    for candidate in candidates:
        if candidate.is_file() or (candidate / "__main__.py").is_file():
            return candidate
    text = f"run_script found no script {path!r}. It looked for {' and '.join(map(str, candidates))}. "
    if " " in path.strip():
        text += 'Give each argument by itself, as in run_script("train.py", "--epochs", 3). '
    raise FileNotFoundError(text + _COPY_ALL)


def load_script(script: Path, main: types.ModuleType) -> types.CodeType:
    """Gives `main` the attributes that Python gives a script."""
    file = script / "__main__.py" if script.is_dir() else script
    source = file.read_bytes()
    vars(main).update(__file__=str(file), __cached__=None, __loader__=SourceFileLoader("__main__", str(file)))
    try:
        return compile(source, str(file), "exec", dont_inherit=True)
    except SyntaxError as error:
        if file.suffix == ".py":
            raise
        raise ValueError(
            f"{file} is not a Python script. Give run_script the Python file that it starts, with that file's arguments"
        ) from error


def import_directory(name: str, directories: Sequence[Path]) -> str:
    """What goes first on the import path: as under `python -m`, the working directory, if that finds the module."""
    package = name.partition(".")[0]
    if not package or "/" in name:
        raise ValueError(f'run_module takes a name such as "package.train", not {name!r}. For a path, use run_script')
    importlib.invalidate_caches()
    if not PathFinder.find_spec(package, [os.getcwd(), *sys.path]):
        for directory in map(str, directories):
            if PathFinder.find_spec(package, [directory]):
                return directory
    return os.getcwd()


def load_module(name: str, main: types.ModuleType) -> types.CodeType:
    """Imports the packages above the module, and gives `main` the attributes that `python -m` gives it."""
    spec = _spec_of(name)
    if spec.submodule_search_locations is not None:
        spec = _spec_of(f"{name}.__main__")
    loader: Any = spec.loader
    code: types.CodeType | None = loader.get_code(spec.name)
    if code is None:
        raise ImportError(f"run_module cannot run {name!r}, which is not written in Python", name=name)
    vars(main).update(
        __file__=spec.origin, __cached__=spec.cached, __loader__=loader, __package__=spec.parent, __spec__=spec
    )
    return code


def _spec_of(name: str) -> ModuleSpec:
    try:
        spec = importlib.util.find_spec(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):  # One of its packages imports something that is missing.
            raise
        spec = None
    if spec is None:
        hint = 'Leave out the ".py", or use run_script.' if name.endswith(".py") else _COPY_ALL
        raise ModuleNotFoundError(f"run_module found no module {name!r}. {hint}", name=name)
    return spec

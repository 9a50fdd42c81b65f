"""From a file and a name to the template that registration would send."""

from __future__ import annotations

import importlib
import inspect
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from ..settings.job import JobRequest
from ..system.wording import describe_error
from .serialized import Serialized


class CannotExplain(Exception):
    """The message gives the cause and the remedy."""


def load_task(file: Path, name: str) -> Any:
    """Imports `file` as `pyflyte run` does. The task may be of either SDK. Raises CannotExplain."""
    given, file = file, file.resolve()
    if file.suffix != ".py":
        raise CannotExplain(f"{file} is not a Python file.")
    root = next(parent for parent in file.parents if not (parent / "__init__.py").exists())
    module_name = ".".join(file.with_suffix("").relative_to(root).parts).removesuffix(".__init__")
    sys.path.insert(0, str(root))
    try:
        module = _import(module_name)
    except (Exception, SystemExit) as error:
        raise CannotExplain(_import_failure(given, error)) from error
    if Path(getattr(module, "__file__", None) or "").resolve() != file:
        raise CannotExplain(f"The name {module_name!r} belongs to another module. Rename {file.name}.")
    entity = getattr(module, name, None)
    if _is_supervised(entity):
        return entity
    fault = f"{file.name} has no {name!r}" if entity is None else f"{name} is not a task with a config of this package"
    tasks = [key for key, value in vars(module).items() if _is_supervised(value)]
    example = "TaskEnvironment(plugin_config=Guarded())" if is_flyte2(entity) else "@task(task_config=Guarded())"
    remedy = f"Choose from: {', '.join(tasks)}" if tasks else f"Give it one, as in {example}"
    raise CannotExplain(f"{fault}. {remedy}.")


def _import(name: str) -> ModuleType:
    """`flyte run` initialises its SDK first, so a file may ask for the domain. Here the SDK is not known beforehand."""
    try:
        return importlib.import_module(name)
    except Exception as error:
        if not isinstance(error, getattr(sys.modules.get("flyte.errors"), "InitializationError", ())):
            raise
    import flyte.config

    defaults = flyte.config.auto().task
    flyte.init(project=defaults.project or "local", domain=defaults.domain or "local")
    return importlib.import_module(name)


def _import_failure(file: Path, error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    lines = [f", at line {frame.lineno}" for frame in frames if Path(frame.filename) == file.resolve()]
    text = f"{file} cannot be imported{''.join(lines[-1:])}: {describe_error(error)}"
    if isinstance(error, ModuleNotFoundError):
        text += ". Registration needs it too: install it, or import it inside the task"
    return f"{text.rstrip('.')}."


def is_flyte2(task: Any) -> bool:
    return hasattr(task, "plugin_config")


def serialize(task: Any) -> Serialized:
    """Imports only the task's own SDK."""
    if is_flyte2(task):
        from . import flyte2

        return flyte2.serialize(task)
    from . import flyte1

    return flyte1.serialize(task)


def _is_supervised(entity: object) -> bool:
    return isinstance(inspect.getattr_static(entity, "job", None), JobRequest)

"""From a file and a name to the template that registration would send."""

from __future__ import annotations

import importlib
import sys
import traceback
from collections import OrderedDict
from pathlib import Path
from typing import Any

from flytekit import ImageSpec
from flytekit.configuration import FastSerializationSettings, Image, ImageConfig, SerializationSettings
from flytekit.tools.translator import get_serializable

from ..system.wording import describe_error
from ..tasks.supervised import SupervisedTask


class CannotExplain(Exception):
    """The message gives the cause and the remedy."""


def load_task(file: Path, name: str) -> SupervisedTask:
    """Imports `file` as `pyflyte run` does. Raises CannotExplain."""
    given, file = file, file.resolve()
    if file.suffix != ".py":
        raise CannotExplain(f"{file} is not a Python file.")
    root = next(parent for parent in file.parents if not (parent / "__init__.py").exists())
    module_name = ".".join(file.with_suffix("").relative_to(root).parts).removesuffix(".__init__")
    sys.path.insert(0, str(root))
    try:
        module = importlib.import_module(module_name)
    except (Exception, SystemExit) as error:
        raise CannotExplain(_import_failure(given, error)) from error
    if Path(getattr(module, "__file__", None) or "").resolve() != file:
        raise CannotExplain(f"The name {module_name!r} belongs to another module. Rename {file.name}.")
    entity = getattr(module, name, None)
    if isinstance(entity, SupervisedTask):
        return entity
    fault = f"{file.name} has no {name!r}" if entity is None else f"{name} is not a task with a config of this package"
    tasks = [key for key, value in vars(module).items() if isinstance(value, SupervisedTask)]
    remedy = f"Choose from: {', '.join(tasks)}" if tasks else "Give it one, as in @task(task_config=Guarded())"
    raise CannotExplain(f"{fault}. {remedy}.")


def _import_failure(file: Path, error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    lines = [f", at line {frame.lineno}" for frame in frames if Path(frame.filename) == file.resolve()]
    text = f"{file} cannot be imported{''.join(lines[-1:])}: {describe_error(error)}"
    if isinstance(error, ModuleNotFoundError):
        text += ". Registration needs it too: install it, or import it inside the task"
    return f"{text.rstrip('.')}."


def image_specs(task: SupervisedTask) -> list[ImageSpec]:
    config: Any = task.task_config
    holders = [getattr(config, role, None) for role in ("worker", "launcher", "master")]
    if task.pod_template and task.pod_template.pod_spec:
        holders += task.pod_template.pod_spec.containers
    images = [task.container_image, *(getattr(holder, "image", None) for holder in holders)]
    return [image for image in images if isinstance(image, ImageSpec)]


class _EveryImage(ImageConfig):
    """Has an answer for each name, because flytekit builds an ImageSpec that it does not find here."""

    def find_image(self, name: str) -> Image:
        return super().find_image(name) or Image(name, f"<{name} image>", "latest")


def template_of(task: SupervisedTask) -> Any:
    """flyteidl's TaskTemplate, as fast registration writes it."""
    images = [Image(spec.id, *spec.image_name().rsplit(":", 1)) for spec in image_specs(task)]
    settings = SerializationSettings(
        image_config=_EveryImage(Image("default", "<default image>", "latest"), images),
        project="project",
        domain="domain",
        version="version",
        fast_serialization_settings=FastSerializationSettings(True, ".", "<code bundle>"),
    )
    return get_serializable(OrderedDict(), settings, task).template.to_flyte_idl()

"""A flytekit task, as registration would send it."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any

from flytekit import ImageSpec
from flytekit.configuration import FastSerializationSettings, Image, ImageConfig, SerializationSettings
from flytekit.tools.translator import get_serializable

from ..tasks.supervised import SupervisedTask
from .serialized import Serialized


def serialize(task: SupervisedTask) -> Serialized:
    return Serialized(
        _template_of(task), task.task_config, {spec.image_name(): spec.env or {} for spec in _image_specs(task)}
    )


def _image_specs(task: SupervisedTask) -> list[ImageSpec]:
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


def _template_of(task: SupervisedTask) -> Any:
    """flyteidl's TaskTemplate, as fast registration writes it."""
    images = [Image(spec.id, *spec.image_name().rsplit(":", 1)) for spec in _image_specs(task)]
    settings = SerializationSettings(
        image_config=_EveryImage(Image("default", "<default image>", "latest"), images),
        project="project",
        domain="domain",
        version="version",
        fast_serialization_settings=FastSerializationSettings(True, ".", "<code bundle>"),
    )
    return get_serializable(OrderedDict(), settings, task).template.to_flyte_idl()

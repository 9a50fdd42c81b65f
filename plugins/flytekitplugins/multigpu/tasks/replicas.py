"""What the configs with a `Worker` have in common."""

from __future__ import annotations

from typing import Any

from flytekit import Resources
from flytekit.configuration import SerializationSettings
from flytekit.core.python_auto_container import get_registerable_container_image
from flytekit.core.resources import convert_resources_to_resource_model

from . import kubeflow
from .kubeflow import RestartPolicy


def one_of(name: str, value: object, old_name: str, old_value: object) -> object:
    if value is not None and old_value is not None:
        raise ValueError(f"{name} and {old_name} say the same thing. Keep {name}")
    return old_value if value is None else value


def has_resources(replica: Any) -> bool:
    """If it has, Flyte uses them in place of the task's, and of a node's."""
    return any(part and part != Resources() for part in (replica.requests, replica.limits))


def spec_of(replica: Any, count: int, settings: SerializationSettings) -> dict[str, Any]:
    resources = convert_resources_to_resource_model(requests=replica.requests, limits=replica.limits)
    return kubeflow.replica_spec(
        replicas=count,
        image=replica.image and get_registerable_container_image(replica.image, settings.image_config),
        resources=resources.to_flyte_idl() if resources.requests or resources.limits else None,
        restart_policy=(replica.restart_policy or RestartPolicy.FAILURE).value,
    )

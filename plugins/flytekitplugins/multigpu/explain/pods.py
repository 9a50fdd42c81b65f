"""The pods that Flyte and the training operator make of a task template, less what their own configuration adds."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from typing import Any

from flyteidl.core import tasks_pb2
from flyteidl.plugins.kubeflow import mpi_pb2, pytorch_pb2
from google.protobuf.json_format import MessageToDict, ParseDict

GPU = "nvidia.com/gpu"
Json = dict[str, Any]

_CUSTOM_MESSAGES = {"pytorch": pytorch_pb2.DistributedPyTorchTrainingTask, "mpi": mpi_pb2.DistributedMPITrainingTask}
_RESTART_POLICIES = ("Never", "OnFailure", "Always")
_KUBERNETES_GRACE_PERIOD = 30


@dataclass(frozen=True)
class Pods:
    """Pods that are all alike."""

    role: str
    count: int
    spec: Json
    primary_name: str

    @property
    def container(self) -> Json:
        return _named(self.spec["containers"], self.primary_name)

    @property
    def gpus(self) -> int:
        resources = self.container.get("resources", {})
        # Flyte takes a request for the limit where there is none.
        amounts = {**resources.get("requests", {}), **resources.get("limits", {})}
        return int(float(amounts.get(GPU, 0)))

    @property
    def grace_period(self) -> int:
        return int(self.spec.get("terminationGracePeriodSeconds", _KUBERNETES_GRACE_PERIOD))


def custom_of(template: Any) -> Any:
    """The Kubeflow job's message, or None for one pod. A field that flyteidl does not know raises ParseError."""
    kind = _CUSTOM_MESSAGES.get(template.type)
    return kind and ParseDict(MessageToDict(template.custom), kind())


def pods_of(template: Any, base: Json | None = None) -> list[Pods]:
    """Those that host ranks come first. `base` is the pod spec of the cluster's PodTemplate."""
    spec, name = _own_spec(template)
    spec = _laid_over(base, spec, name) if base else spec
    if template.extended_resources.HasField("shared_memory"):
        _add_shared_memory(spec, name, template.extended_resources.shared_memory)
    if template.type == "clustered-task":
        return [Pods("worker", int(template.custom["replicas"]), {**spec, "restartPolicy": "Never"}, name)]
    if (custom := custom_of(template)) is None:
        return [Pods("pod", 1, {**spec, "restartPolicy": "Never"}, name)]
    replicas = {"worker": custom.worker_replicas}
    if template.type == "mpi":
        replicas["launcher"] = custom.launcher_replicas
    return [_replica(role, replica.common, spec, name, template.type) for role, replica in replicas.items()]


def variables_of(container: Json) -> dict[str, str]:
    return {entry["name"]: entry.get("value", "") for entry in container.get("env", []) if "valueFrom" not in entry}


def _named(containers: list[Json], name: str) -> Json:
    return next((container for container in containers if container["name"] == name), {})


def _own_spec(template: Any) -> tuple[Json, str]:
    if template.HasField("k8s_pod"):
        spec = _with_whole_numbers(MessageToDict(template.k8s_pod.pod_spec))
        name = template.config["primary_container_name"]
        for amounts in _named(spec["containers"], name).get("resources", {}).values():
            if "gpu" in amounts:
                amounts[GPU] = amounts.pop("gpu")
        return spec, name
    own = template.container
    container = {
        "name": "task",
        "image": own.image,
        "command": list(own.command),
        "args": list(own.args),
        "env": [{"name": pair.key, "value": pair.value} for pair in own.env],
        "resources": _resources(own.resources),
    }
    return {"containers": [container]}, "task"


def _with_whole_numbers(value: Any) -> Any:
    """protobuf's Struct knows only floats."""
    if isinstance(value, dict):
        return {key: _with_whole_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_whole_numbers(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _resources(resources: Any) -> Json:
    def name_of(entry: Any) -> str:
        name: str = tasks_pb2.Resources.ResourceName.Name(entry.name).lower().replace("_", "-")
        return GPU if name == "gpu" else name

    parts = {"requests": resources.requests, "limits": resources.limits}
    return {part: {name_of(entry): entry.value for entry in entries} for part, entries in parts.items() if entries}


def _merged(under: Any, over: Any) -> Any:
    """As Flyte merges a PodTemplate: lists are joined, and any other value replaces the one under it."""
    if isinstance(under, dict) and isinstance(over, dict):
        return {**under, **{key: _merged(under.get(key), value) for key, value in over.items()}}
    return [*under, *over] if isinstance(under, list) and isinstance(over, list) else over


def base_container(base: Json, name: str = "primary") -> Json:
    containers = base.get("containers", [])
    return dict(_merged(_named(containers, "default"), _named(containers, name)))


def _laid_over(base: Json, spec: Json, primary_name: str) -> Json:
    containers = [
        _merged(base_container(base, "primary" if own["name"] == primary_name else own["name"]), own)
        for own in spec["containers"]
    ]
    rest = {key: value for key, value in base.items() if key != "initContainers"}
    return copy.deepcopy({**_merged(rest, spec), "containers": containers})


def _add_shared_memory(spec: Json, primary_name: str, memory: Any) -> None:
    limit = {"sizeLimit": memory.size_limit} if memory.size_limit else {}
    spec.setdefault("volumes", []).append({"name": memory.mount_name, "emptyDir": {"medium": "Memory", **limit}})
    mounts = _named(spec["containers"], primary_name).setdefault("volumeMounts", [])
    mounts.append({"name": memory.mount_name, "mountPath": memory.mount_path})


def _replica(role: str, replica: Any, spec: Json, primary_name: str, new_name: str) -> Pods:
    spec = {**copy.deepcopy(spec), "restartPolicy": _RESTART_POLICIES[replica.restart_policy]}
    container = _named(spec["containers"], primary_name)
    container["name"] = new_name
    container["image"] = replica.image or container["image"]
    resources = _merged(container.get("resources", {}), _resources(replica.resources))
    container["resources"] = {part: amounts for part, amounts in resources.items() if amounts}
    return Pods(role, replica.replicas, spec, new_name)

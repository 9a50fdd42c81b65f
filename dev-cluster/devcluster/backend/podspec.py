"""Turns a task template's container or pod into a pod spec."""

import dataclasses
import re
from pathlib import Path
from typing import Any

from flyteidl.core import tasks_pb2
from flyteidl.core.workflow_pb2 import TaskNodeOverrides
from google.protobuf.json_format import MessageToDict

from devcluster.errors import Refused
from devcluster.node.spec import PodSpec, Volume

GPU = "nvidia.com/gpu"
UNLIMITED_SHM = "50%"


def pod_spec_of(template: tasks_pb2.TaskTemplate, overrides: TaskNodeOverrides) -> PodSpec:
    if overrides.pod_template.HasField("pod_spec"):
        spec = _from_pod(overrides.pod_template, overrides.pod_template.primary_container_name)
    elif template.HasField("k8s_pod"):
        spec = _from_pod(template.k8s_pod, template.config.get("primary_container_name", ""))
    elif template.HasField("container"):
        container = template.container
        if container.data_config.enabled:
            raise Refused("The dev-cluster has no co-pilot to move a ContainerTask's data. Use a Python task.")
        env = {pair.key: pair.value for pair in container.env}
        spec = PodSpec(tuple(container.command), tuple(container.args), env, limits=limits_of(container.resources))
    else:
        raise Refused(f"Task {template.id.name} has no container, and the dev-cluster runs nothing else.")
    if not spec.command and not spec.args:
        raise Refused(f"Task {template.id.name} has no command, and the dev-cluster has no image to take one from.")
    for extended in (template.extended_resources, overrides.extended_resources):
        if extended.shared_memory.mount_path == "/dev/shm":
            spec = dataclasses.replace(spec, shm_size=_tmpfs_size(extended.shared_memory.size_limit))
    return dataclasses.replace(spec, limits=limits_of(overrides.resources) or spec.limits)


def limits_of(resources: tasks_pb2.Resources) -> dict[str, str]:
    entries = [*resources.requests, *resources.limits]  # Flyte uses a request as the limit where none is given
    names = [tasks_pb2.Resources.ResourceName.Name(entry.name).lower() for entry in entries]
    return {GPU if name == "gpu" else name: entry.value for name, entry in zip(names, entries, strict=True)}


def _from_pod(pod: tasks_pb2.K8sPod, primary_name: str) -> PodSpec:
    spec = MessageToDict(pod.pod_spec)
    containers = spec.get("containers", [])
    if len(containers) != 1 or spec.get("initContainers"):
        raise Refused("The dev-cluster runs one container in a pod. Remove sidecars and init containers.")
    container = containers[0]
    if primary_name and container.get("name") != primary_name:
        raise Refused(f"The pod has no container named {primary_name!r}. Correct `primary_container_name`.")
    variables = container.get("env", [])
    if container.get("envFrom") or any(set(entry.get("valueFrom", ())) - {"fieldRef"} for entry in variables):
        raise Refused("The dev-cluster sets variables only from `value` and `fieldRef`. Use those, or Flyte secrets.")
    resources = container.get("resources", {})
    uid = {**spec.get("securityContext", {}), **container.get("securityContext", {})}.get("runAsUser")
    volumes, shm_size = _volumes(spec, container)
    return PodSpec(
        command=tuple(container.get("command", ())),
        args=tuple(container.get("args", ())),
        env={entry["name"]: entry.get("value", "") for entry in variables},
        field_env={e["name"]: e["valueFrom"]["fieldRef"]["fieldPath"] for e in variables if "valueFrom" in e},
        limits={**resources.get("requests", {}), **resources.get("limits", {})},
        volumes=volumes,
        shm_size=shm_size,
        grace_period=spec.get("terminationGracePeriodSeconds", PodSpec.grace_period),
        uid=None if uid is None else int(uid),
    )


def _volumes(spec: dict[str, Any], container: dict[str, Any]) -> tuple[tuple[Volume, ...], str]:
    sources = {volume["name"]: volume for volume in spec.get("volumes", [])}
    mounts = container.get("volumeMounts", [])
    if len({mount["mountPath"] for mount in mounts}) < len(mounts):
        raise Refused("Two volumes are mounted at one path, which Kubernetes rejects. Remove one.")
    volumes, shm_size = [], PodSpec.shm_size
    for mount in mounts:
        source, path = sources.get(mount["name"], {}), mount["mountPath"]
        if "emptyDir" in source and path.rstrip("/") == "/dev/shm":
            shm_size = _tmpfs_size(source["emptyDir"].get("sizeLimit"))
        elif "emptyDir" in source:
            volumes.append(Volume(path))
        elif "hostPath" in source and Path(source["hostPath"]["path"]).exists():
            volumes.append(Volume(path, Path(source["hostPath"]["path"]), mount.get("readOnly", False)))
        else:
            raise Refused(f"Cannot mount volume {mount['name']!r}. Use an emptyDir, or a hostPath that exists.")
    return tuple(volumes), shm_size


def _tmpfs_size(quantity: str | None) -> str:
    if not quantity:
        return UNLIMITED_SHM
    # The kubernetes package can parse these too, but takes a second to import.
    if not (parts := re.fullmatch(r"(\d+(?:\.\d+)?)(?:([kKMGT])(i?))?", str(quantity))):
        raise Refused(f"{quantity!r} is no size for shared memory. Write it like 512Mi or 2G.")
    exponent = " KMGT".index((parts[2] or " ").upper())
    return str(int(float(parts[1]) * (1024 if parts[3] else 1000) ** exponent))

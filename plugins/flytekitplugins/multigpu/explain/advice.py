"""Warnings: what is accepted at registration, and goes wrong on the cluster."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

from flyteidl.plugins.kubeflow import common_pb2

from ..settings.job import VERDICT_TIME
from ..settings.platform import Settings
from ..settings.values import format_duration
from .pods import GPU, Pods, custom_of

_IDLE_LAUNCHER = (
    "Flyte gives the launcher the task's GPUs too, where they sit idle. Ask for them in Worker(limits=...)."
)


def warnings(template: Any, pods: list[Pods], settings: Settings, config: object) -> list[str]:
    return [
        *_about_gpus(pods[0], settings, config),
        *(_IDLE_LAUNCHER for group in pods if group.role == "launcher" and group.gpus),
        *_about_outer_timeouts(template, settings),
        *_about_grace(pods[0], settings),
        *_about_mounts(pods[0]),
        *_about_policies(template, pods),
    ]


def _about_gpus(hosts: Pods, settings: Settings, config: object) -> Iterator[str]:
    job, gpus = settings.job, hosts.gpus
    resources = hosts.container.get("resources", {})
    if (asked := int(float(resources.get("requests", {}).get(GPU, gpus)))) != gpus:
        yield f"The pod requests {asked} GPUs and is limited to {gpus}, which Kubernetes refuses. Make them equal."
    field = next((name for name in ("slots", "nproc_per_node") if hasattr(config, name)), None)
    if job.launcher == "single":
        return
    if field is None:
        if gpus > 1:
            yield f'Each pod has one rank and {gpus} GPUs. For a rank on each, use ElasticTorch(nproc_per_node="auto").'
    elif job.ranks_per_pod == "auto":
        if not gpus:
            yield f'{field}="auto" starts one rank, because the pod asks for no GPU. Add Resources(gpu=...).'
    elif gpus and gpus != job.ranks_per_pod:
        effect = "ranks would have to share one" if gpus < job.ranks_per_pod else "some have no rank of their own"
        yield (
            f"{field} is {job.ranks_per_pod} and the pod's number of GPUs is {gpus}, so {effect}. "
            f'Make them equal, or write {field}="auto".'
        )


def _about_outer_timeouts(template: Any, settings: Settings) -> Iterator[str]:
    custom, timeouts = custom_of(template), settings.timeouts
    outer = {
        "The task's timeout": template.metadata.timeout.ToTimedelta().total_seconds(),
        "run_policy.active_deadline_seconds": custom.run_policy.active_deadline_seconds if custom else 0,
    }
    names = ("startup", "idle") if settings.job.launcher == "single" else ("startup", "hang", "collective", "idle")
    ending = timeouts.shutdown + VERDICT_TIME
    for what, seconds in outer.items():
        if not seconds or timeouts.total + ending <= seconds:
            continue
        late = [name for name in (*names, "total") if seconds < getattr(timeouts, name) + ending < math.inf]
        if late:
            listed = ", ".join(f"{name} ({format_duration(getattr(timeouts, name))})" for name in late)
            yield (
                f"{what} ({format_duration(seconds)}) can end the job, with no diagnosis, before {listed} would. "
                "Raise it, or set Timeouts(total=...) below it, with room for scheduling."
            )


def _about_grace(hosts: Pods, settings: Settings) -> Iterator[str]:
    needed = math.ceil(settings.timeouts.shutdown + VERDICT_TIME)
    if hosts.grace_period < needed:
        yield (
            f"The pod's grace period ({hosts.grace_period} s) is shorter than shutdown and the verdict need "
            f"({needed} s), so a preempted pod can be killed in the middle of a save. "
            "Raise terminationGracePeriodSeconds, or lower shutdown."
        )


def _about_mounts(hosts: Pods) -> Iterator[str]:
    paths = Counter(mount["mountPath"].rstrip("/") for mount in hosts.container.get("volumeMounts", []))
    if paths["/dev/shm"] > 1:
        yield (
            "/dev/shm is mounted twice, which Flyte refuses. Remove the pod template's mount, "
            "or set increase_shared_mem=False and no shared_memory."
        )


def _about_policies(template: Any, pods: list[Pods]) -> Iterator[str]:
    if (custom := custom_of(template)) is None:
        return
    if custom.run_policy.clean_pod_policy == common_pb2.CLEANPOD_POLICY_NONE:
        yield "With clean_pod_policy NONE, a pod that is stuck keeps its GPUs after the job has ended. Use RUNNING."
    for group in pods:
        if group.spec["restartPolicy"] == "Never":
            yield f"With {group.role}.restart_policy NEVER, one killed container fails the job with no diagnosis."

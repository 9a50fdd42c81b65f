"""A process that removes the pod of an MPIJob's lost launcher, so that the agent never loads the Kubernetes client."""

from __future__ import annotations

from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

from ...protocol import wire
from ...system import child

_REQUEST_TIMEOUT = 10


@dataclass(frozen=True)
class RemoveLauncher(wire.Message):
    namespace: str
    worker: str
    launcher: str
    addresses: tuple[str, ...]
    """Those of the launcher that fell silent. Its successor has the same name."""


@dataclass(frozen=True)
class LauncherRemoval(wire.Message):
    removed: bool = False
    obstacle: str = ""


def main(channel: child.Channel) -> None:
    from kubernetes import client, config

    request = channel.receive(RemoveLauncher)
    try:
        config.load_incluster_config()  # type: ignore[no-untyped-call]
        answer = LauncherRemoval(removed=remove(client.CoreV1Api(), request))
    except config.ConfigException:
        answer = LauncherRemoval(obstacle="it has no token for the Kubernetes API")
    except client.ApiException as error:
        forbidden = error.status == HTTPStatus.FORBIDDEN
        obstacle = "its service account may not get and delete pods" if forbidden else f"Kubernetes said {error.reason}"
        answer = LauncherRemoval(obstacle=obstacle)
    except Exception as error:
        answer = LauncherRemoval(obstacle=f"the Kubernetes API cannot be reached ({type(error).__name__})")
    channel.send(answer)


def remove(api: Any, request: RemoveLauncher) -> bool:
    """False if the launcher has ended, is gone or has been replaced."""
    from kubernetes import client

    common = {"namespace": request.namespace, "_request_timeout": _REQUEST_TIMEOUT}
    own = api.read_namespaced_pod(request.worker, **common)
    try:
        launcher = api.read_namespaced_pod(request.launcher, **common)
        is_the_silent_one = launcher.status.phase == "Running" and launcher.status.pod_ip in request.addresses
        if not (is_the_silent_one and _jobs_of(launcher) & _jobs_of(own)):
            return False
        # With a grace period Kubernetes would wait for the lost node's kubelet.
        options = client.V1DeleteOptions(
            grace_period_seconds=0, preconditions=client.V1Preconditions(uid=launcher.metadata.uid)
        )
        api.delete_namespaced_pod(request.launcher, body=options, **common)
    except client.ApiException as error:
        if error.status in (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT):  # Another worker was first.
            return False
        raise
    return True


def _jobs_of(pod: Any) -> set[str]:
    return {owner.uid for owner in pod.metadata.owner_references or () if owner.kind == "MPIJob"}

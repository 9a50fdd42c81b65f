"""Which pod of the job this is."""

from __future__ import annotations

import re
import secrets
import socket
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import metadata

from ..protocol.failure import Failed, setup_error
from ..protocol.messages import MPI_LAUNCHER_INDEX, Hello
from ..settings.job import JobRequest

# Flyte's names for a PyTorchJob's pod come first: with `hostNetwork` the host name is the node's.
_NAME_VARIABLES = ("FLYTE_INTERNAL_WORKER_NAME", "_F_WN", "POD_NAME", "HOSTNAME")


@dataclass(frozen=True)
class Identity:
    index: int
    name: str
    node: str = ""
    is_local: bool = False
    """Whether it is one of a local run's pods, which all live on this machine."""
    incarnation: str = field(default_factory=lambda: secrets.token_hex(16))

    def hello(self, address: str, lead_address: str, proof: str = "") -> Hello:
        release = metadata.version("flytekitplugins-multigpu")
        return Hello(
            self.index, self.name, self.incarnation, address, lead_address, release=release, node=self.node, proof=proof
        )


def pod_names(environ: Mapping[str, str]) -> list[str]:
    return [*filter(None, map(environ.get, _NAME_VARIABLES)), socket.gethostname()]


def identify(job: JobRequest, environ: Mapping[str, str]) -> Identity:
    """Raises Failed where a job of several pods has been started as one ordinary pod."""
    names, node = pod_names(environ), environ.get("NODE_NAME", "")
    if job.layout == "single":
        return Identity(0, names[0], node)
    if job.layout == "mpi" and "OMPI_MCA_orte_default_hostfile" in environ and "-worker-" not in names[0]:
        return Identity(MPI_LAUNCHER_INDEX, names[0], node)
    if job.layout == "mpi" or "PET_RDZV_ENDPOINT" in environ:
        for name in names:
            if numbered := re.search(r"-worker-(\d+)$", name):
                return Identity(int(numbered[1]), name, node)
            if job.layout == "mpi" and name.endswith("-launcher"):
                return Identity(MPI_LAUNCHER_INDEX, name, node)
    raise Failed(
        setup_error(
            f"This task needs several pods, but pod {names[0]} is not part of a Kubeflow job: "
            f"Flyte's `{job.layout}` backend plugin seems to be off.",
            f"install the Kubeflow training operator, and add `{job.layout}` to `enabled-plugins` and "
            "`default-for-task-types` in Flyte's configuration. If it is on and pods use `hostNetwork`, give them "
            "their name in POD_NAME through the downward API.",
        )
    )

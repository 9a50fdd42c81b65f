"""Every kind of cluster, by the name that a registered task gives as its `--layout`."""

from __future__ import annotations

from collections.abc import Mapping

from ..agent.cluster import Cluster
from ..agent.identity import Identity
from .kubeflow.mpi_job import MpiJob
from .kubeflow.pytorch_job import PyTorchJob

CLUSTERS: dict[str, type[Cluster]] = {"single": Cluster, "pytorch": PyTorchJob, "mpi": MpiJob}


class Local(Cluster):
    """A local run, whose pods are all processes of this machine."""

    can_resume = False

    def __init__(self, index: int, *, is_one_pod: bool) -> None:
        self._index = index
        self.is_one_pod = is_one_pod

    def identify(self, environ: Mapping[str, str]) -> Identity:
        return Identity(self._index, f"local-worker-{self._index}", is_local=True)

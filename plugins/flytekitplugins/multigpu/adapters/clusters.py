"""Every kind of cluster, by the name that a registered task gives as its `--layout`."""

from __future__ import annotations

import os
from collections.abc import Mapping

from ..agent.cluster import Cluster
from ..agent.identity import Identity
from .jobset import JobSet
from .kubeflow.mpi_job import MpiJob
from .kubeflow.pytorch_job import PyTorchJob

CLUSTERS: dict[str, type[Cluster]] = {"single": Cluster, "pytorch": PyTorchJob, "mpi": MpiJob, "jobset": JobSet}
# In a drill, which replaces pods as a cluster does: the layout that the task has there.
DRILL_VARIABLE = "_FLYTE_MULTIGPU_DRILL"


class Local(Cluster):
    """A local run, whose pods are all processes of this machine."""

    def __init__(self, index: int, *, is_one_pod: bool) -> None:
        self._index = index
        self.is_one_pod = is_one_pod
        rehearsed = CLUSTERS.get(os.environ.get(DRILL_VARIABLE, ""))
        self.can_resume = rehearsed is not None
        self.any_pod_leads = rehearsed is not None and rehearsed.any_pod_leads
        self.replaces_pods = rehearsed is not None and rehearsed.replaces_pods

    def identify(self, environ: Mapping[str, str]) -> Identity:
        return Identity(self._index, f"local-worker-{self._index}", is_local=True)

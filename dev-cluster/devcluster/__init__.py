"""A local stand-in for a Flyte backend and the Kubeflow training operator, for development and tests."""

from devcluster.backend.records import Attempt, Outcome
from devcluster.cluster import Cluster
from devcluster.errors import Failure, Refused
from devcluster.node.pod import Pod
from devcluster.node.spec import PodPlan
from devcluster.run import Run

__all__ = ["Attempt", "Cluster", "Failure", "Outcome", "Pod", "PodPlan", "Refused", "Run"]

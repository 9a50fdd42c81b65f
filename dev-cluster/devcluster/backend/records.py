"""What an execution was asked to do, and what has happened in it."""

import dataclasses
import time
from collections.abc import Mapping, Sequence

from flyteidl.core.identifier_pb2 import Identifier
from flyteidl.core.literals_pb2 import LiteralMap

from devcluster.backend.conditions import Conditions
from devcluster.backend.platform import Platform
from devcluster.errors import Failure
from devcluster.node.pod import Pod
from devcluster.node.spec import PodPlan

Plans = Mapping[str, PodPlan | Sequence[PodPlan]]


@dataclasses.dataclass
class Attempt:
    name: str
    number: int
    task: Identifier = dataclasses.field(repr=False)
    input_prefix: str
    output_prefix: str
    raw_output_prefix: str
    previous_checkpoint_prefix: str | None
    error: Failure | None = None
    finished: bool = False
    suspended: bool = False  # a Kubeflow job's `runPolicy.suspend`
    conditions: Conditions = dataclasses.field(default_factory=Conditions)  # of a Kubeflow job
    pods: dict[str, Pod] = dataclasses.field(default_factory=dict)  # the newest of each short name
    all_pods: list[Pod] = dataclasses.field(default_factory=list, repr=False)  # replaced ones too

    @property
    def checkpoint_prefix(self) -> str:
        return f"{self.raw_output_prefix}/_flytecheckpoints"


@dataclasses.dataclass
class NodeRecord:
    inputs: LiteralMap
    outputs: LiteralMap | None = None
    error: Failure | None = None
    attempts: list[Attempt] = dataclasses.field(default_factory=list)
    started: float = dataclasses.field(default_factory=time.time)
    ended: float | None = None


@dataclasses.dataclass(frozen=True)
class Outcome:
    outputs: LiteralMap | None
    error: Failure | None
    attempts: list[Attempt]

    @property
    def succeeded(self) -> bool:
        return self.error is None


@dataclasses.dataclass(repr=False)
class Execution:
    platform: Platform
    project: str
    domain: str
    name: str
    workflow: str
    env: Mapping[str, str] = dataclasses.field(default_factory=dict)
    plans: Plans = dataclasses.field(default_factory=dict)
    overwrite_cache: bool = False
    nodes: dict[str, NodeRecord] = dataclasses.field(default_factory=dict)
    attempts: list[Attempt] = dataclasses.field(default_factory=list)
    _pods_planned: dict[str, int] = dataclasses.field(default_factory=dict)

    def data_prefix(self, node_id: str) -> str:
        return f"{self.platform.store.base}/metadata/{self.project}-{self.domain}-{self.name}/{node_id}/data"

    def next_plan(self, short_name: str) -> PodPlan:
        """A list of plans is used up one by one by the pods of that name; its last one stays."""
        plans = self.plans.get(short_name) or self.plans.get("*") or PodPlan()
        if isinstance(plans, PodPlan):
            return plans
        count = self._pods_planned[short_name] = self._pods_planned.get(short_name, 0) + 1
        return plans[min(count, len(plans)) - 1]

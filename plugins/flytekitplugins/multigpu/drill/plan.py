"""What a drill will do to a task."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace

from ..adapters.clusters import CLUSTERS
from ..settings import platform
from ..settings.job import JobRequest
from ..settings.timeouts import Timeouts
from ..tasks.local_job import as_local
from .faults import SILENT_NODES, FaultName
from .task import DrilledTask, DrillError

_TAKING_A_POD = ("node-loss", "lead-loss", "preempt")


@dataclass(frozen=True)
class Plan:
    task: DrilledTask
    fault: FaultName
    job: JobRequest
    """As it is run here."""
    settings: platform.Settings
    """The task's own."""
    shortened: tuple[str, float] | None
    """The limit that ends the fault, and its value in the drill."""
    checkpoint_timeout: float
    to_end: bool

    @property
    def victim(self) -> int:
        return 0 if self.fault == "lead-loss" else self.job.max_pods - 1

    @property
    def is_seen_by_no_pod(self) -> bool:
        return self.fault in SILENT_NODES and self.job.pods == 1

    @property
    def needs_replacement(self) -> bool:
        """Whether the job can go on only with a new pod in the victim's place. No worker replaces a launcher."""
        outlives_victim = self.job.pods > 1 and (self.victim > 0 or self.task.job.layout == "pytorch")
        return self.fault in _TAKING_A_POD and outlives_victim and not (self.job.spares or self.restarts_all_pods)

    @property
    def restarts_all_pods(self) -> bool:
        """Whether the cluster answers the loss of the victim by starting every pod anew, as a JobSet does."""
        return self.fault in _TAKING_A_POD and self.job.pods > 1 and not CLUSTERS[self.task.job.layout].replaces_pods

    @property
    def has_slack(self) -> bool:
        """Whether the task, on a cluster, can go on without one of its pods."""
        return self.task.job.pods > self.task.job.min_pods


def make(task: DrilledTask, fault: FaultName, *, timeout: float, checkpoint_timeout: float, to_end: bool) -> Plan:
    own = task.job
    try:
        settings = platform.resolve(own, {**os.environ, **task.environment})
    except platform.SettingError as error:
        raise DrillError(f"{error}.") from error
    if settings.report_only and fault in ("hang", "bad-node"):
        raise DrillError(f"report_only is set, so nothing would be done about the {fault}. Unset it for the drill.")
    if fault == "shrink" and own.max_pods == own.min_pods:
        example = f'nnodes="{max(1, own.min_pods - 1)}:{max(2, own.min_pods)}"'
        raise DrillError(f"The task cannot shrink. That takes an ElasticTorch or a SafeHorovod with {example}.")
    is_alone = own.min_pods == 1 and own.ranks_per_pod == 1
    name = "node_lost" if fault in SILENT_NODES else ("idle" if is_alone else "hang") if fault == "hang" else None
    timeouts, shortened = own.timeouts.explicit(), None
    if name and timeout < getattr(settings.timeouts, name):
        timeouts[name], shortened = timeout, (name, timeout)
    has_spare = own.pods > 1 if fault == "bad-node" else fault in _TAKING_A_POD and own.pods > own.min_pods
    has_spare &= CLUSTERS[own.layout].replaces_pods
    job = replace(as_local(own, spares=int(has_spare)), timeouts=Timeouts(**timeouts))
    if fault == "shrink":
        job = replace(job, layout="pytorch", max_pods=own.min_pods + 1)
    return Plan(task, fault, job, settings, shortened, checkpoint_timeout, to_end)

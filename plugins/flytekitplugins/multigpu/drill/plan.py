"""What a drill will do to a task."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace

from ..settings import platform
from ..settings.job import JobRequest
from ..settings.timeouts import Timeouts
from ..tasks import local
from ..tasks.supervised import SupervisedTask
from .faults import FaultName


class DrillError(Exception):
    """The drill could not be carried out. The message gives the cause and the remedy."""


@dataclass(frozen=True)
class Plan:
    task: SupervisedTask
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
        """The last pod, so that it is the lead only where there is no other."""
        return self.job.min_pods - 1

    @property
    def has_slack(self) -> bool:
        """Whether the task, on a cluster, can go on without one of its pods."""
        return self.task.job.pods > self.task.job.min_pods


def make(task: SupervisedTask, fault: FaultName, *, timeout: float, checkpoint_timeout: float, to_end: bool) -> Plan:
    own = task.job
    try:
        settings = platform.resolve(own, {**os.environ, **(task.environment or {})})
    except platform.SettingError as error:
        raise DrillError(f"{error}.") from error
    if settings.report_only and fault in ("hang", "bad-node"):
        raise DrillError(f"report_only is set, so nothing would be done about the {fault}. Unset it for the drill.")
    is_alone = own.min_pods == 1 and own.ranks_per_pod == 1
    name = {"hang": "idle" if is_alone else "hang", "node-loss": "node_lost"}.get(fault)
    timeouts, shortened = own.timeouts.explicit(), None
    if name and timeout < getattr(settings.timeouts, name):
        timeouts[name], shortened = timeout, (name, timeout)
    takes_a_pod = fault == "bad-node" or (fault in ("node-loss", "preempt") and own.pods > own.min_pods)
    job = replace(local.as_local(own, spares=int(takes_a_pod and own.min_pods > 1)), timeouts=Timeouts(**timeouts))
    return Plan(task, fault, job, settings, shortened, checkpoint_timeout, to_end)

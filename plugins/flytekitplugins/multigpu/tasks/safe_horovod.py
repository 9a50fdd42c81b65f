"""Horovod on one pod or many, with no launcher pod and no sshd."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass

from ..settings.job import JobRequest
from . import kubeflow, options, sdks


@dataclass
class SafeHorovod(options.Supervision):
    """Runs the task's function on every rank under `horovodrun`. Rank 0's return value is the task's.

    Raises ValueError for a bad value.
    """

    nnodes: int | str = 1
    """How many pods, or a range such as "2:4"."""
    nproc_per_node: int | str = 1
    """Ranks in each pod. "auto" means one for each visible GPU."""
    _: KW_ONLY
    spares: int = 0
    """Further pods, checked and warm, that wait to step in."""
    start_method: str = options.DEFAULT_START_METHOD
    increase_shared_mem: bool = True
    run_policy: kubeflow.RunPolicy | None = None
    scheduler: options.Scheduler = "kubeflow"
    """What makes the pods of a job of several. "jobset" needs Flyte 2."""

    def request(self) -> JobRequest:
        job = self._request(
            "horovod",
            **options.pod_counts(self.nnodes, self.spares),
            ranks_per_pod=options.ranks_per_pod("nproc_per_node", self.nproc_per_node),
            start_method=options.start_method(self.start_method),
        )
        kubeflow.run_policy(job, self.run_policy)
        options.check_scheduler(self.scheduler)
        return job

    def refuse_on_flyte1(self) -> None:
        options.refuse_jobset(self.scheduler)


sdks.offer_to_flytekit()

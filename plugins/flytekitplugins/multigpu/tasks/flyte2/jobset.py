"""`scheduler="jobset"`: a `clustered-task`, which Flyte 2 runs as a JobSet."""

from __future__ import annotations

from typing import Any

from google.protobuf.json_format import MessageToDict

from ...settings.job import JobRequest
from ..kubeflow import DEFAULT_TTL
from ..options import whole_number
from .job_kind import JobKind

# So that a lost pod costs none of the task's `retries`. The agents bound the restarts that make no progress, and this
# ends a job whose agents never start, which a JobSet restarts without a pause.
DEFAULT_RESTARTS = 100
_USE_KUBEFLOW = 'or use scheduler="kubeflow"'


def clustered_task(config: Any, job: JobRequest, task: Any) -> JobKind:
    """The agents use none of its values for torchrun."""
    from flyteidl2.plugins.clustered_pb2 import ClusteredTaskSpec

    policy = config.run_policy
    _refuse(job, policy)

    def number(name: str, default: int) -> int:
        value = getattr(policy, name, None)
        return default if value is None else whole_number(f"run_policy.{name}", value)

    spec = ClusteredTaskSpec(
        replicas=job.pods,
        nproc_per_node=1 if job.ranks_per_pod == "auto" else job.ranks_per_pod,
        failure_policy={"max_restarts": number("backoff_limit", DEFAULT_RESTARTS)},
        ttl_seconds_after_finished={"value": number("ttl_seconds_after_finished", DEFAULT_TTL)},
    )
    return JobKind("clustered-task", 1, "jobset", MessageToDict(spec))


def _refuse(job: JobRequest, policy: Any) -> None:
    reason = "a JobSet starts all its pods anew when one is lost"
    if job.spares:
        raise ValueError(
            f'scheduler="jobset" cannot have spares: {reason}, so none could step in. Remove them, {_USE_KUBEFLOW}'
        )
    if job.min_pods != job.max_pods:
        raise ValueError(
            f'scheduler="jobset" cannot have a range of nnodes: {reason}, so the job could not go on with fewer. '
            f"Give one number, {_USE_KUBEFLOW}"
        )
    if getattr(policy, "active_deadline_seconds", None) is not None:
        raise ValueError(
            'scheduler="jobset" cannot have run_policy.active_deadline_seconds: Flyte gives a JobSet no deadline. '
            "Use Timeouts(total=...)"
        )
    if getattr(policy, "clean_pod_policy", None) is not None:
        raise ValueError(
            'scheduler="jobset" cannot have run_policy.clean_pod_policy: a JobSet ends only when all its pods have '
            "exited, and keeps them for ttl_seconds_after_finished. Remove it"
        )

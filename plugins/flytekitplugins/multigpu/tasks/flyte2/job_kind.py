"""What Flyte 2's backend is asked to make for a task."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from ...settings.job import JobRequest
from .. import kubeflow


@dataclass(frozen=True)
class JobKind:
    task_type: str
    version: int
    layout: str
    """A key of `adapters.clusters.CLUSTERS`."""
    custom: dict[str, Any] = field(default_factory=dict)


ONE_POD = JobKind("python", 0, "single")


def pytorch_job(config: Any, job: JobRequest, task: Any) -> JobKind:
    from flyteidl2.plugins.kubeflow import pytorch_pb2

    return JobKind("pytorch", 1, "pytorch", kubeflow.pytorch_job(job, config.run_policy, pytorch_pb2))

"""The helper classes of the stock Kubeflow plugins, and the job policies under which a verdict can be read.

Only attributes are read, so the stock plugins' classes of the same names serve as well.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from types import ModuleType
from typing import TYPE_CHECKING, Any

from ..settings.job import JobRequest
from ..settings.platform import DEFAULT_MAX_RESTARTS
from .options import whole_number

if TYPE_CHECKING:
    from flytekit import ImageSpec, Resources

# The backstop for a finished job that Flyte still sees as running. Long enough for its pods' logs to be read.
DEFAULT_TTL = 3600
# The operator adds up the container restarts of all pods, whatever the job's progress. One spare on a bad node adds
# hundreds a day, so no smaller number is safe. The agents bound the restarts themselves.
DEFAULT_BACKOFF_LIMIT = 2**31 - 1


# The values are those of both Flytes' messages.
class RestartPolicy(Enum):
    ALWAYS = 2
    FAILURE = 1
    NEVER = 0


class CleanPodPolicy(Enum):
    NONE = 0
    ALL = 2
    RUNNING = 1


@dataclass
class RunPolicy:
    """What is left unset gets a value under which no pod outlives the job."""

    clean_pod_policy: CleanPodPolicy | None = None
    ttl_seconds_after_finished: int | None = None
    active_deadline_seconds: int | None = None
    backoff_limit: int | None = None


@dataclass
class _Replica:
    command: list[str] | None = None
    image: str | ImageSpec | None = None
    requests: Resources | None = None
    limits: Resources | None = None
    replicas: int | None = None
    restart_policy: RestartPolicy | None = None


class Worker(_Replica):
    """The pods of a `HorovodJob` that host the ranks."""


class Launcher(_Replica):
    """The pod of a `HorovodJob` that runs horovodrun and the coordinator. It has no GPUs."""


def run_policy(job: JobRequest, given: Any) -> dict[str, Any]:
    """The fields of Flyte's message. Raises ValueError."""
    if given is not None and job.layout == "single":
        raise ValueError(
            "run_policy belongs to a Kubeflow job, and a task on one pod is an ordinary pod. "
            "Remove it; Timeouts(total=...) limits the run time"
        )
    given = RunPolicy() if given is None else given
    if not hasattr(given, "clean_pod_policy"):
        raise ValueError(f"run_policy must be a RunPolicy, not {given!r}")
    clean = given.clean_pod_policy or CleanPodPolicy.RUNNING
    if isinstance(clean, str):  # As Flyte 2's torch plugin has it.
        clean = CleanPodPolicy.__members__.get(clean.upper(), clean)
    if not isinstance(clean, Enum):
        raise ValueError(f"clean_pod_policy must be a CleanPodPolicy, not {clean!r}")

    def number(name: str, default: int | None) -> int | None:
        value = getattr(given, name)
        if value == 0:
            raise ValueError(f"run_policy.{name} cannot be 0, which Flyte reads as no limit. Give it 1 or more")
        return default if value is None else whole_number(f"run_policy.{name}", value)

    return {
        "clean_pod_policy": clean.value,
        "ttl_seconds_after_finished": number("ttl_seconds_after_finished", DEFAULT_TTL),
        "active_deadline_seconds": number("active_deadline_seconds", None),
        "backoff_limit": number("backoff_limit", DEFAULT_BACKOFF_LIMIT),
    }


def replica_spec(**fields: Any) -> dict[str, Any]:
    """Newer backends read `common`, and older ones the fields beside it."""
    return {**fields, "common": fields}


def pytorch_job(job: JobRequest, policy: Any, pytorch_pb2: ModuleType) -> dict[str, Any]:
    """With an elastic config Flyte creates only workers, all alike. Their agents use none of its values."""
    from google.protobuf.json_format import MessageToDict

    task = pytorch_pb2.DistributedPyTorchTrainingTask(
        worker_replicas=replica_spec(replicas=job.pods, restart_policy=RestartPolicy.FAILURE.value),
        elastic_config=pytorch_pb2.ElasticConfig(
            rdzv_backend="c10d",
            min_replicas=job.min_pods,
            max_replicas=job.pods,
            nproc_per_node=1 if job.ranks_per_pod == "auto" else job.ranks_per_pod,
            max_restarts=DEFAULT_MAX_RESTARTS if job.max_restarts is None else job.max_restarts,
        ),
        run_policy=run_policy(job, policy),
    )
    return MessageToDict(task)

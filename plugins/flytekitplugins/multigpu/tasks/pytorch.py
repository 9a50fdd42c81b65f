"""One rank in each pod, as a drop-in for kfpytorch's `PyTorch`."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from flyteidl.plugins.kubeflow import pytorch_pb2
from flytekit import ExecutionParameters, ImageSpec, Resources
from flytekit.configuration import SerializationSettings
from flytekit.extend import TaskPlugins
from google.protobuf.json_format import MessageToDict, ParseDict

from ..settings.job import MAX_PODS, JobRequest
from . import kubeflow, options
from .kubeflow import RestartPolicy, RunPolicy, Worker
from .replicas import has_resources, one_of, spec_of
from .supervised import SupervisedTask

_OPERATORS_PORT = "23456"
_WHY_ALIKE = "Flyte makes the pods of a job that can replace any of them from one spec"


@dataclass
class Master:
    """The pod of rank 0 in a `PyTorch` job. It must ask for the same as the workers."""

    image: str | ImageSpec | None = None
    requests: Resources | None = None
    limits: Resources | None = None
    restart_policy: RestartPolicy | None = None


@dataclass
class PyTorch(options.Supervision):
    """Runs the task's function once in the master's pod, and once in each worker's. Rank 0's value is the task's.

    Takes every field of kfpytorch's `PyTorch`. Raises ValueError for a value that cannot be honoured.
    """

    master: Master = field(default_factory=Master)
    worker: Worker = field(default_factory=Worker)
    run_policy: RunPolicy | None = None
    num_workers: int | None = None
    increase_shared_mem: bool = True
    start_method: str = field(default=options.DEFAULT_START_METHOD, kw_only=True)

    def request(self) -> JobRequest:
        for role, replica in (("master", self.master), ("worker", self.worker)):
            if not hasattr(replica, "restart_policy") or hasattr(replica, "replicas") != (role == "worker"):
                raise ValueError(f"{role} must be a {role.title()}, not {replica!r}")
        if getattr(self.worker, "command", None):
            raise ValueError("worker.command would replace the agent, which gives that pod its rank. Remove it")
        workers = one_of("worker.replicas", self.worker.replicas, "num_workers", self.num_workers)
        if workers is None:
            raise ValueError("Say how many workers the master has, as in PyTorch(worker=Worker(replicas=2))")
        pods = 1 + options.whole_number("worker.replicas", workers, least=0, most=MAX_PODS - 1)
        job = self._request(
            "torch",
            layout="pytorch",
            min_pods=pods,
            max_pods=pods,
            start_method=options.start_method(self.start_method),
        )
        kubeflow.run_policy(job, self.run_policy)
        self.restart_policy()
        return job

    def refuse_on_flyte2(self) -> None:
        raise ValueError(
            "PyTorch takes flytekit's images and resources, which Flyte 2 cannot read. "
            "Use ElasticTorch(nnodes=..., nproc_per_node=1), and give the TaskEnvironment those"
        )

    def restart_policy(self) -> RestartPolicy:
        """Raises ValueError."""
        given = [replica.restart_policy for replica in (self.master, self.worker) if replica.restart_policy]
        if not all(hasattr(policy, "value") for policy in given):
            raise ValueError(f"restart_policy must be a RestartPolicy, not {given!r}")
        # By value, because the stock plugins' enum members all compare equal.
        policies = {RestartPolicy(policy.value) for policy in given}
        if RestartPolicy.ALWAYS in policies:
            raise ValueError("With restart_policy ALWAYS the pod would never end. Use FAILURE, the default")
        if len(policies) > 1:
            raise ValueError(f"master.restart_policy and worker.restart_policy differ, but {_WHY_ALIKE}. Keep one")
        return policies.pop() if policies else RestartPolicy.FAILURE


class PyTorchTask(SupervisedTask):
    def _configure(self) -> None:
        super()._configure()
        config = self.task_config
        roles = [config.master, *([config.worker] if self.job.pods > 1 else [])]
        holder = self._alike("requests and limits", roles, has_resources, self._resources_of)
        image = self._alike(
            "image", roles, lambda role: role.image, lambda role: role.image or self.container_image or ""
        )
        self._pods = Worker(
            image=image.image, requests=holder.requests, limits=holder.limits, restart_policy=config.restart_policy()
        )

    def _resources_of(self, role: Any) -> tuple[Resources, Resources] | None:
        """None where the platform's defaults would apply, which the other role's may replace."""
        source = role if has_resources(role) else self.resources
        return (source.requests or Resources(), source.limits or Resources()) if has_resources(source) else None

    def _alike(self, what: str, roles: list[Any], is_set: Callable[[Any], Any], value: Callable[[Any], Any]) -> Any:
        """The role that speaks for all pods."""
        values = [each for each in map(value, roles) if each is not None]
        if values and values[0] != values[-1]:
            raise ValueError(
                f"The master and the workers of {self.name} differ in {what}, but {_WHY_ALIKE}. Give Master and Worker "
                "the same, or leave both unset and give it in @task(...)"
            )
        return next(filter(is_set, roles), roles[0])

    def replica_of_ranks(self) -> Any:
        return self._pods

    def get_custom(self, settings: SerializationSettings) -> dict[str, Any]:
        job = ParseDict(super().get_custom(settings) or {}, pytorch_pb2.DistributedPyTorchTrainingTask())
        workers = pytorch_pb2.DistributedPyTorchTrainingReplicaSpec(**spec_of(self._pods, self.job.pods, settings))
        job.worker_replicas.CopyFrom(workers)
        return MessageToDict(job)

    def pre_execute(self, user_params: ExecutionParameters | None) -> ExecutionParameters | None:
        if self._is_supervised() and "GROUP_RANK" in os.environ:
            _describe_job_with_a_master()
        return super().pre_execute(user_params)


def _describe_job_with_a_master() -> None:
    """The operator's variables for such a job, from which a `torchrun` that the task starts takes its options."""
    for name in ("PET_RDZV_BACKEND", "PET_RDZV_ENDPOINT", "PET_MAX_RESTARTS"):
        os.environ.pop(name, None)
    os.environ.update(
        PET_MASTER_ADDR=os.environ["MASTER_ADDR"],
        PET_MASTER_PORT=_OPERATORS_PORT,  # The ranks' own store holds MASTER_PORT.
        PET_NNODES=os.environ["GROUP_WORLD_SIZE"],
        PET_NODE_RANK=os.environ["GROUP_RANK"],
        PET_NPROC_PER_NODE="auto",
    )


TaskPlugins.register_pythontask_plugin(PyTorch, PyTorchTask)

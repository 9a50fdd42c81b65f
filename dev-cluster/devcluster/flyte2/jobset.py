"""A JobSet of one indexed Job, as Flyte 2 builds it for a `clustered-task`."""

import dataclasses
import secrets

from flyteidl2.core.tasks_pb2 import TaskTemplate
from flyteidl2.plugins.clustered_pb2 import ClusteredTaskSpec, RdzvBackend

from devcluster.backend.job import Job, JobFailed
from devcluster.backend.kubeflow import custom_of
from devcluster.backend.records import Attempt, Execution
from devcluster.errors import Refused
from devcluster.node.dns import Zone
from devcluster.node.pod import Pod
from devcluster.node.spec import PodSpec


class JobSet(Job):
    def __init__(self, execution: Execution, attempt: Attempt, spec: PodSpec, template: TaskTemplate) -> None:
        task = custom_of(template, ClusteredTaskSpec())
        if task.replicas < 1 or task.nproc_per_node < 1:
            raise Refused("Flyte rejects a clustered-task without `replicas` and `nproc_per_node` of 1 or more.")
        self._most_restarts, self._restarts, self._has_failed = task.failure_policy.max_restarts, 0, False
        env = {
            **spec.env,
            "NNODES": str(task.replicas),
            "NPROC_PER_NODE": str(task.nproc_per_node),
            "MASTER_PORT": "29500",
            "RDZV_BACKEND": "c10d" if task.runtime.torchrun.rdzv_backend == RdzvBackend.C10D else "static",
            "JOBSET_NAME": attempt.name,
            "JOBSET_MAX_RESTARTS": str(self._most_restarts),
            "POD_NAMESPACE": spec.namespace,
        }
        specs = {
            f"worker-{index}": dataclasses.replace(
                spec,
                env={**env, "JOB_COMPLETION_INDEX": str(index)},
                hostname=f"{attempt.name}-workers-0-{index}",
                subdomain=attempt.name,
            )
            for index in range(task.replicas)
        }
        super().__init__(execution, attempt, specs)
        self.zone = Zone()

    def pod_name(self, short_name: str) -> str:
        return f"{self.specs[short_name].hostname}-{secrets.token_hex(3)[:5]}"

    def create_pod(self, short_name: str) -> None:
        spec = self.specs[short_name]
        env = {**spec.env, "JOBSET_RESTART_ATTEMPT": str(self._restarts)}
        self.specs[short_name] = dataclasses.replace(spec, env=env)
        super().create_pod(short_name)

    def reconcile(self) -> bool:
        pods = list(self.attempt.pods.values())
        if not self._has_failed and not any(map(_counts_as_failed, pods)):
            return all(pod.phase == "Succeeded" for pod in pods)
        if not self._has_failed:
            self._has_failed = True
            for pod in pods:
                if pod.lost:
                    pod.mark_terminating()
                else:
                    pod.evict()
        if not all(pod.deleted and pod.ended.is_set() for pod in pods):  # A lost node's pod holds the Job up.
            return False
        if self._restarts >= self._most_restarts:
            code = "ReachedMaxRestarts" if self._most_restarts else "FailedJobs"
            raise JobFailed(code, f"JobSet {self.attempt.name} has failed, because its Job has.", recoverable=True)
        self._restarts, self._has_failed = self._restarts + 1, False
        for short_name in self.specs:
            self.create_pod(short_name)
        return False


def _counts_as_failed(pod: Pod) -> bool:
    return pod.phase == "Failed" or (pod.terminating and pod.phase != "Succeeded")

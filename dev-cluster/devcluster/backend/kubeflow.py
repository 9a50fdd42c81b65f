"""PyTorchJob and MPIJob, as Flyte builds them and the training operator runs them."""

import dataclasses
import threading
import time
from typing import Any

from flyteidl.core.tasks_pb2 import TaskTemplate
from flyteidl.plugins.kubeflow import common_pb2, mpi_pb2, pytorch_pb2
from google.protobuf.json_format import MessageToDict, ParseDict

from devcluster.backend.job import Job, JobFailed
from devcluster.backend.podspec import GPU, limits_of
from devcluster.backend.records import Attempt, Execution
from devcluster.errors import Failure, Refused
from devcluster.node.dns import Zone
from devcluster.node.network import free_port
from devcluster.node.pod import Pod
from devcluster.node.spec import PodSpec, RestartPolicy, Volume

RESTART_POLICIES: list[RestartPolicy] = ["Never", "OnFailure", "Always"]
KUBEXEC = """#!/bin/sh
echo "dev-cluster: pods cannot use kubectl exec here. Reach $1 over the network." >&2
exit 1
"""


class KubeflowJob(Job):
    replaces_failed_pods = False

    def __init__(
        self, execution: Execution, attempt: Attempt, specs: dict[str, PodSpec], policy: common_pb2.RunPolicy
    ) -> None:
        super().__init__(execution, attempt, specs)
        self._policy, self._started = policy, time.monotonic()
        self._conditions, self._stamping = attempt.conditions, threading.Lock()
        self._removed: set[Pod] = set()
        self._last_seen: object = None
        self._cleaned_up = False

    def stamp_conditions(self, pods: dict[str, Pod]) -> None:
        """Apply the kind's own rules to the pods that exist."""
        raise NotImplementedError

    def pod_changed(self) -> None:
        """The operator looks once for each event that Kubernetes knows of, and not in between."""
        with self._stamping:
            pods = {name: pod for name, pod in self.attempt.pods.copy().items() if pod not in self._removed}
            seen = [(pod, pod.phase, pod.terminating, pod.restarts) for pod in pods.values()]
            if seen != self._last_seen and not (self._conditions.end or self._conditions.get("Suspended")):
                self._last_seen = seen
                self.stamp_conditions(pods)
        super().pod_changed()

    def reconcile(self) -> bool:
        if not self._conditions.end and not self._follow_suspension():
            self._enforce_limits()
            self._replace_deleted_pods()
        with self._stamping:
            current, end = self._conditions.current(), self._conditions.end
        if current.kind == "Failed":
            message = f"{type(self).__name__} {self.attempt.name} has failed because {current.message}."
            raise JobFailed("DownstreamSystemError", message, recoverable=True)
        if end and current.kind != "Succeeded":  # over for the operator, and running for Flyte
            self.clean_up()
            if 0 < self._policy.ttl_seconds_after_finished <= self._conditions.clock() - end.at:
                message = f"{type(self).__name__} {self.attempt.name} was deleted while it showed {current.kind}."
                raise Failure("ResourceDeletedExternally", message, recoverable=True, origin="system")
        return current.kind == "Succeeded"

    def clean_up(self) -> None:
        if self._cleaned_up:
            return
        self._cleaned_up, policy = True, self._policy.clean_pod_policy
        if policy != common_pb2.CLEANPOD_POLICY_NONE:
            self.delete_pods()  # RUNNING and ALL differ only in pods that have ended
        elif self._policy.ttl_seconds_after_finished:
            timer = threading.Timer(self._policy.ttl_seconds_after_finished, self.delete_pods)
            timer.daemon = True
            timer.start()

    def _follow_suspension(self) -> bool:
        """Whether the job is suspended. A pod that is still there when the job resumes is judged like any other."""
        pods, wanted = self.attempt.pods.copy(), self.attempt.suspended
        with self._stamping:
            if self._conditions.end or wanted == bool(self._conditions.get("Suspended")):
                return wanted
            if wanted:
                self._conditions.stamp("Suspended")
            else:
                self._removed.update(pod for pod in pods.values() if pod.deleted and pod.ended.is_set())
                self._started = time.monotonic()
                self._conditions.clear("Suspended")
        for short_name, pod in pods.items():
            if not wanted:
                if pod in self._removed:
                    self.create_pod(short_name)
            elif pod.lost:
                pod.mark_terminating()
            else:
                pod.evict()
        return wanted

    def _replace_deleted_pods(self) -> None:
        for short_name, pod in self.attempt.pods.copy().items():
            if self.replaces_failed_pods and pod.phase == "Failed" and pod.evicted and not pod.deleted:
                pod.evict()
            if pod.deleted and pod.ended.is_set() and pod not in self._removed:
                self.pod_changed()  # No pod goes before its last phase has been judged.
                self._removed.add(pod)
                self.pod_changed()
                if pod.replaceable and not self._conditions.end:
                    self.create_pod(short_name)

    def _enforce_limits(self) -> None:
        pods = [pod for pod in self.attempt.pods.values() if pod.phase == "Running" and pod not in self._removed]
        restarts = sum(pod.restarts for pod in pods)
        if 0 < self._policy.backoff_limit <= restarts:
            reason = "it has reached its backoff limit"
        elif 0 < self._policy.active_deadline_seconds <= time.monotonic() - self._started:
            reason = "it was active for longer than its deadline"
        else:
            return
        with self._stamping:
            if self._conditions.end:
                return
            self._conditions.stamp("Failed", reason)
        self.delete_pods()  # whatever the clean-up policy says


class PyTorchJob(KubeflowJob):
    def __init__(self, execution: Execution, attempt: Attempt, spec: PodSpec, template: TaskTemplate) -> None:
        task = custom_of(template, pytorch_pb2.DistributedPyTorchTrainingTask())
        if not task.HasField("elastic_config"):
            raise Refused("The dev-cluster runs only elastic PyTorch jobs. Give the task an elastic config.")
        elastic, platform = task.elastic_config, execution.platform
        count, spec = _replicas(spec, task.worker_replicas)
        endpoint = f"{attempt.name}-worker-0:23456" if platform.network else f"127.0.0.1:{free_port()}"
        env = {
            **spec.env,
            **({"_F_DES": "Earliest"} if platform.error_aggregation else {}),
            "PYTHONUNBUFFERED": "1",
            "PET_RDZV_ENDPOINT": endpoint,
            "PET_RDZV_BACKEND": elastic.rdzv_backend or "c10d",
            "PET_NNODES": f"{elastic.min_replicas}:{elastic.max_replicas}",
            "PET_NPROC_PER_NODE": str(elastic.nproc_per_node),
            "PET_MAX_RESTARTS": str(elastic.max_restarts),
        }
        spec = dataclasses.replace(spec, env=env, field_env={**spec.field_env, "_F_WN": "metadata.name"})
        super().__init__(execution, attempt, _workers(count, spec), task.run_policy)
        self.zone = Zone()
        self.replaces_failed_pods = spec.restart_policy != "Never"

    def stamp_conditions(self, pods: dict[str, Pod]) -> None:
        states = [(pod.phase, pod.terminating) for pod in pods.values()]
        phases = [phase for phase, _ in states]
        restarts = self.replaces_failed_pods
        if "Failed" in phases and restarts:
            self._conditions.stamp("Restarting")
        if "Succeeded" in phases:
            self._conditions.stamp("Succeeded")
        elif ("Running", False) in states:
            self._conditions.stamp("Running")
        if "Failed" in phases or ("Running", True) in states:
            self._conditions.stamp("Restarting" if restarts else "Failed", "a Worker replica failed")


class MPIJob(KubeflowJob):
    def __init__(self, execution: Execution, attempt: Attempt, spec: PodSpec, template: TaskTemplate) -> None:
        if execution.platform.network is None:
            raise Refused("An mpi task needs a private /etc/mpi, which only isolated pods have. Run as root.")
        task = custom_of(template, mpi_pb2.DistributedMPITrainingTask())
        count, worker = _replicas(spec, task.worker_replicas)
        _, launcher = _replicas(spec, task.launcher_replicas)
        worker = dataclasses.replace(worker, args=tuple(task.worker_replicas.command) or worker.args)
        if not worker.command:
            worker = dataclasses.replace(worker, command=("sleep",), args=("365d",))
        self._launcher_has_gpu = launcher.limits.get(GPU, "0") != "0"
        env = {
            **launcher.env,
            **({} if self._launcher_has_gpu else {"NVIDIA_VISIBLE_DEVICES": "", "NVIDIA_DRIVER_CAPABILITIES": ""}),
            "OMPI_MCA_plm_rsh_agent": "/etc/mpi/kubexec.sh",
            "OMPI_MCA_orte_default_hostfile": "/etc/mpi/hostfile",
            "I_MPI_HYDRA_BOOTSTRAP": "rsh",
            "I_MPI_HYDRA_BOOTSTRAP_EXEC": "/etc/mpi/kubexec.sh",
        }
        launcher = dataclasses.replace(launcher, args=tuple(task.launcher_replicas.command) or launcher.args, env=env)
        self._config = execution.platform.root / "mpi" / attempt.name
        specs = {
            **_workers(count, self._with_config(worker, "worker")),
            "launcher": self._with_config(launcher, "launcher"),
        }
        super().__init__(execution, attempt, specs, task.run_policy)
        # One slot for each, whatever the task's `slots` says.
        self._write("launcher/hostfile", "".join(f"{name} slots=1\n" for name in self._hosts(list(specs))))
        self._write_discovery_script()

    def reconcile(self) -> bool:
        self._write_discovery_script()
        return super().reconcile()

    def stamp_conditions(self, pods: dict[str, Pod]) -> None:
        launcher = pods["launcher"].phase if "launcher" in pods else "Pending"
        if launcher == "Succeeded":
            self._conditions.stamp("Succeeded")
            return
        if launcher == "Running":
            self._conditions.stamp("Running")
        for short_name, pod in pods.items():
            if pod.phase == "Failed":
                self._conditions.stamp("Failed", f"a {short_name.partition('-')[0].title()} replica failed")

    def _with_config(self, spec: PodSpec, role: str) -> PodSpec:
        (self._config / role).mkdir(parents=True)
        self._write(f"{role}/kubexec.sh", KUBEXEC)
        return dataclasses.replace(spec, volumes=(*spec.volumes, Volume("/etc/mpi", self._config / role, True)))

    def _hosts(self, short_names: list[str]) -> list[str]:
        workers = [name for name in short_names if name != "launcher"]
        return [self.pod_name(name) for name in ["launcher"] * self._launcher_has_gpu + workers]

    def _write_discovery_script(self) -> None:
        running = sorted(name for name, pod in self.attempt.pods.items() if pod.phase == "Running")
        self._write(
            "launcher/discover_hosts.sh", "#!/bin/sh\n" + "".join(f"echo {h}:1\n" for h in self._hosts(running))
        )

    def _write(self, name: str, text: str) -> None:
        path, draft = self._config / name, self._config / "draft"
        if not path.exists() or path.read_text() != text:
            draft.write_text(text)
            draft.chmod(0o555)
            draft.replace(path)


def custom_of(template: TaskTemplate, message: Any) -> Any:
    if template.task_type_version != 1:
        raise Refused(f"The dev-cluster runs only version 1 of {template.type} tasks. Use a current flytekit plugin.")
    return ParseDict(MessageToDict(template.custom), message, ignore_unknown_fields=True)


def _replicas(spec: PodSpec, replica: Any) -> tuple[int, PodSpec]:
    settings = replica.common if replica.HasField("common") else replica
    limits = limits_of(settings.resources) if settings.HasField("resources") else spec.limits
    policy = RESTART_POLICIES[settings.restart_policy]
    return settings.replicas, dataclasses.replace(spec, limits=limits, restart_policy=policy)


def _workers(count: int, spec: PodSpec) -> dict[str, PodSpec]:
    if count < 1:
        raise Refused("The job has no workers, which Flyte rejects. Ask for at least one replica.")
    return {f"worker-{index}": spec for index in range(count)}

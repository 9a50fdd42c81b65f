"""Horovod as an MPIJob, as a drop-in for kfmpi's `HorovodJob`."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from flyteidl.plugins.kubeflow import mpi_pb2
from flytekit import Resources
from flytekit.configuration import SerializationSettings
from flytekit.extend import TaskPlugins
from google.protobuf.json_format import MessageToDict

from ..settings.job import MAX_PODS, JobRequest
from . import kubeflow, options
from .kubeflow import Launcher, RestartPolicy, RunPolicy, Worker
from .replicas import has_resources, one_of, spec_of
from .supervised import SupervisedTask

_DISCOVERY_SCRIPT = "/etc/mpi/discover_hosts.sh"
_LOG_LEVELS = ("TRACE", "DEBUG", "INFO", "WARNING", "ERROR", "FATAL")


@dataclass
class HorovodJob(options.Supervision):
    """Runs the task's function on `slots` ranks in each worker. Rank 0's return value is the task's.

    Takes every field of kfmpi's `HorovodJob`. Raises ValueError for a value that cannot be honoured.
    """

    worker: Worker = field(default_factory=Worker)
    launcher: Launcher = field(default_factory=Launcher)
    run_policy: RunPolicy | None = None
    slots: int | str = 1
    """Ranks in each worker. "auto" means one for each visible GPU."""
    verbose: bool | None = False
    log_level: str | None = "INFO"
    discovery_script_path: str | None = _DISCOVERY_SCRIPT
    elastic_timeout: int | None = options.Default(1200)
    """The wait for workers, like `Timeouts(startup=...)`."""
    num_launcher_replicas: int | None = None
    num_workers: int | None = None
    start_method: str = field(default=options.DEFAULT_START_METHOD, kw_only=True)
    increase_shared_mem: bool = field(default=True, kw_only=True)

    def request(self) -> JobRequest:
        self._refuse_what_cannot_work()
        workers = one_of("worker.replicas", self.worker.replicas, "num_workers", self.num_workers)
        if workers is None:
            raise ValueError("Say how many workers there are, as in HorovodJob(worker=Worker(replicas=2))")
        count = options.whole_number("worker.replicas", workers, most=MAX_PODS)
        job = self._request(
            "horovod",
            layout="mpi",
            min_pods=count,
            max_pods=count,
            ranks_per_pod=options.ranks_per_pod("slots", self.slots),
            start_method=options.start_method(self.start_method),
        )
        kubeflow.run_policy(job, self.run_policy)
        if self.elastic_timeout is None or isinstance(self.elastic_timeout, options.Default):
            return job
        return options.with_limit(job, "startup", self.elastic_timeout, "elastic_timeout")

    def refuse_on_flyte2(self) -> None:
        raise ValueError(
            "HorovodJob is an MPIJob, whose pods need a `command`, and Flyte 2's SDK gives them none. "
            "Use SafeHorovod(nnodes=..., nproc_per_node=...), which needs no launcher"
        )

    def _refuse_what_cannot_work(self) -> None:
        for role, replica in (("worker", self.worker), ("launcher", self.launcher)):
            if not hasattr(replica, "restart_policy"):
                raise ValueError(f"{role} must be a {role.title()}, not {replica!r}")
            if replica.command:
                raise ValueError(
                    f"{role}.command would replace the agent, which gives that pod its code and its part in the job. "
                    "Remove it: no sshd or sleep is needed"
                )
            # By value, because the stock plugins' enum members all compare equal.
            if replica.restart_policy and replica.restart_policy.value == RestartPolicy.ALWAYS.value:
                raise ValueError(f"With {role}.restart_policy ALWAYS the pod would never end. Use FAILURE, the default")
        launchers = one_of(
            "launcher.replicas", self.launcher.replicas, "num_launcher_replicas", self.num_launcher_replicas
        )
        if launchers not in (None, 1):
            raise ValueError(f"An MPIJob has exactly one launcher, not {launchers!r}")
        if _has_gpus(self.launcher.requests) or _has_gpus(self.launcher.limits):
            raise ValueError("The launcher hosts no rank, so its GPUs would sit idle. Remove them, and add a worker")
        if self.discovery_script_path not in (None, _DISCOVERY_SCRIPT):
            raise ValueError("discovery_script_path cannot be honoured: workers report to the launcher themselves")
        if self.log_level is not None and str(self.log_level).upper() not in _LOG_LEVELS:
            raise ValueError(f"log_level must be one of {', '.join(_LOG_LEVELS)}, not {self.log_level!r}")


class HorovodJobTask(SupervisedTask):
    def launcher_command(self) -> list[str]:
        config = self.task_config
        log_level = ["--log-level", config.log_level.upper()] if config.log_level else []
        return [*super().launcher_command(), *log_level, *(["--verbose"] if config.verbose else [])]

    def get_custom(self, settings: SerializationSettings) -> dict[str, Any]:
        config = self.task_config
        job = mpi_pb2.DistributedMPITrainingTask(
            worker_replicas=spec_of(config.worker, self.job.pods, settings),
            launcher_replicas=spec_of(self._launcher_without_gpus(), 1, settings),
            slots=1 if self.job.ranks_per_pod == "auto" else self.job.ranks_per_pod,
            run_policy=kubeflow.run_policy(self.job, config.run_policy),
        )
        return MessageToDict(job)

    def replica_of_ranks(self) -> Any:
        return self.task_config.worker

    def _launcher_without_gpus(self) -> Any:
        """Flyte lays these over the task's resources, so GPUs that `@task` asks for still reach the launcher."""
        launcher = self.task_config.launcher
        if has_resources(launcher):
            return launcher
        requests, limits = (dataclasses.replace(r, gpu=None) for r in (self.resources.requests, self.resources.limits))
        if requests == limits == Resources():
            requests = Resources(cpu="1", mem="1Gi")
        return dataclasses.replace(launcher, requests=requests, limits=limits)


def _has_gpus(resources: Resources | None) -> bool:
    return resources is not None and resources.gpu not in (None, 0, "0")


TaskPlugins.register_pythontask_plugin(HorovodJob, HorovodJobTask)

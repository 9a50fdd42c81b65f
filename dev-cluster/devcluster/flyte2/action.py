"""Runs one action, as Flyte 2's executor does: its prefixes, its variables, its result and its retries."""

import dataclasses
import hashlib
import os

from flyteidl.core.literals_pb2 import LiteralMap
from flyteidl.core.workflow_pb2 import TaskNodeOverrides
from flyteidl2.core.execution_pb2 import ContainerError, ErrorDocument, ExecutionError
from flyteidl2.core.tasks_pb2 import TaskTemplate
from flyteidl2.task.common_pb2 import Inputs, Outputs

from devcluster.backend.job import Job, SinglePod
from devcluster.backend.podspec import pod_spec_of
from devcluster.backend.records import Attempt, Execution
from devcluster.backend.rendering import render
from devcluster.backend.scope import Scope
from devcluster.errors import Failure, Refused
from devcluster.flyte2.jobset import JobSet
from devcluster.flyte2.pytorch import PyTorchJobOfFlyte2
from devcluster.waiting import wait_until

ROOT_ACTION = "a0"
MOST_LAUNCHES = 20  # of one attempt


@dataclasses.dataclass
class Action:
    execution: Execution
    template: TaskTemplate
    inputs: Inputs
    endpoint: str
    """Where pods are told to find the control plane."""

    def run(self, scope: Scope) -> Outputs:
        """Each launch is recorded as an attempt. That of a system retry has the last one's number, name and prefix.

        Flyte 2 counts system failures only while no launch comes between them, so it never ends those retries. We do.
        """
        self.execution.platform.store.write(f"{self._run_base()}/inputs/inputs.pb", self.inputs.SerializeToString())
        number = 0
        while True:
            scope.check()
            launch = self._new_launch(number)
            job = self._job(launch)
            try:
                job.run(scope)
                return self._read_result(launch.output_prefix)
            except Failure as error:
                launch.error = error
                if not error.recoverable:
                    raise
                if error.origin == "user" and number >= self.template.metadata.retries.retries:
                    error.retries_exhausted = True
                    raise
                job.delete_pods()
                if error.origin == "user":
                    number += 1
                else:
                    _await_free_names(launch)
            finally:
                launch.finished = True

    def _run_base(self, shard: str = "") -> str:
        run = self.execution
        return "/".join(filter(None, [run.platform.store.base, shard, run.project, run.domain, run.name]))

    def _prefix(self, number: int) -> str:
        shard = hashlib.sha256(self.execution.name.encode()).hexdigest()[:2]
        return f"{self._run_base(shard)}/{ROOT_ACTION}/{number + 1}"

    def _new_launch(self, number: int) -> Attempt:
        name, prefix = f"{self.execution.name}-{ROOT_ACTION}-{number}", self._prefix(number)
        previous = f"{self._prefix(number - 1)}/_flytecheckpoints" if number else None
        launch = Attempt(name, number, self.template.id, f"{self._run_base()}/inputs", prefix, prefix, previous)
        if sum(each.number == number for each in self.execution.attempts) == MOST_LAUNCHES:
            raise Failure("EndlessSystemRetries", f"After {MOST_LAUNCHES} launches, Flyte 2 would still go on.")
        if self.execution.platform.store.is_local:
            os.makedirs(prefix, exist_ok=True)  # The SDK does not.
        self.execution.attempts.append(launch)
        return launch

    def _job(self, launch: Attempt) -> Job:
        run, template = self.execution, self.template
        if template.type == "mpi" or template.security_context.secrets:
            raise Refused("As Flyte 2, the dev-cluster has neither MPIJobs nor secrets.")
        spec = render(pod_spec_of(template, TaskNodeOverrides()), template, LiteralMap(), launch, run)
        env = {
            **{name: value for name, value in spec.env.items() if name != "FLYTE_INTERNAL_EXECUTION_WORKFLOW"},
            "RUN_NAME": run.name,
            "ACTION_NAME": ROOT_ACTION,
            "_U_RUN_BASE": self._run_base(),
            "_U_ORG_NAME": "local",
            "_U_EP_OVERRIDE": self.endpoint,
            "_U_INSECURE": "true",
        }
        spec = dataclasses.replace(spec, env=env, field_env={**spec.field_env, "_F_PN": "metadata.name"})
        if template.type == "clustered-task":
            return JobSet(run, launch, spec, template)
        if template.type == "pytorch" and "pytorch" in run.platform.plugins:
            return PyTorchJobOfFlyte2(run, launch, spec, template)
        return SinglePod(run, launch, spec)  # Any other type too.

    def _read_result(self, prefix: str) -> Outputs:
        """An error outranks outputs, whichever launch left it."""
        store = self.execution.platform.store
        if (document := store.read_if_there(f"{prefix}/error.pb")) is not None:
            error = ErrorDocument.FromString(document).error
            raise Failure(
                error.code,
                error.message,
                recoverable=error.kind == ContainerError.RECOVERABLE,
                origin="system" if error.origin == ExecutionError.SYSTEM else "user",
            )
        if (outputs := store.read_if_there(f"{prefix}/outputs.pb")) is None:
            raise Failure("MaxSystemFailuresExceeded", f"There is no {prefix}/outputs.pb.", origin="system")
        return Outputs.FromString(outputs)


def _await_free_names(launch: Attempt) -> None:
    """The next launch's pods have the same names."""
    for pod in launch.all_pods:
        wait_until(pod.ended.is_set, pod.spec.grace_period + 60, lambda: "a deleted pod has not ended.")

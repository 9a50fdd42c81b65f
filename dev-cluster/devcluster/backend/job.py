"""The pods of one attempt, and the rules for a task that is one ordinary pod."""

import os
import threading

from devcluster.backend.records import Attempt, Execution
from devcluster.backend.scope import Scope
from devcluster.errors import Failure, Refused
from devcluster.node.dns import Zone
from devcluster.node.pod import Pod
from devcluster.node.spec import PodSpec


class Job:
    def __init__(self, execution: Execution, attempt: Attempt, specs: dict[str, PodSpec]) -> None:
        self.execution, self.attempt, self.specs = execution, attempt, specs
        self.zone: Zone | None = None
        self._changed = threading.Event()

    def run(self, scope: Scope) -> None:
        """Return when the job has succeeded; raise Failure when it has not. Pods may still be terminating."""
        try:
            for short_name in self.specs:
                self.create_pod(short_name)
            while not self.reconcile():
                scope.check()
                self._changed.wait(0.1)
                self._changed.clear()
        except JobFailed:
            self.clean_up()
            raise
        except BaseException:
            self.delete_pods()
            raise
        self.clean_up()

    def reconcile(self) -> bool:
        """Act on the pods' state. Return whether the job has succeeded, or raise JobFailed."""
        raise NotImplementedError

    def pod_changed(self) -> None:
        """Called from any thread."""
        self._changed.set()

    def clean_up(self) -> None:
        """Deal with the pods of a job that has finished by itself."""

    def pod_name(self, short_name: str) -> str:
        return f"{self.attempt.name}-{short_name}"

    def create_pod(self, short_name: str) -> None:
        platform, plan, spec = self.execution.platform, self.execution.next_plan(short_name), self.specs[short_name]
        if platform.network is None and (
            needs := plan.settings_that_need_isolation() + ["volumes"] * bool(spec.volumes)
        ):
            raise Refused(f"Only isolated pods can have {', '.join(needs)}. Run as root.")
        if platform.store.is_local and platform.network and (plan.uid or spec.uid):
            self._open_prefixes_to_all_users()
        name = self.pod_name(short_name)
        pod = Pod(
            name,
            spec,
            plan,
            base=platform.root / "pods" / self.execution.name / f"{name}.{next(platform.pod_numbers)}",
            state=platform.root,
            network=platform.network,
            zone=self.zone,
            on_change=self.pod_changed,
        )
        platform.pods.append(pod)
        self.attempt.all_pods.append(pod)
        self.attempt.pods[short_name] = pod
        self.pod_changed()

    def delete_pods(self) -> None:
        for pod in self.attempt.all_pods:
            pod.evict(replace=False)

    def _open_prefixes_to_all_users(self) -> None:
        for prefix in (self.attempt.output_prefix, self.attempt.raw_output_prefix):
            os.makedirs(prefix, exist_ok=True)
            os.chmod(prefix, 0o777)


class JobFailed(Failure):
    """The job ended by its own rules, and was not deleted."""


class SinglePod(Job):
    def __init__(self, execution: Execution, attempt: Attempt, spec: PodSpec) -> None:
        super().__init__(execution, attempt, {"pod": spec})

    def pod_name(self, short_name: str) -> str:
        return self.attempt.name

    def reconcile(self) -> bool:
        pod = self.attempt.pods["pod"]
        if pod.deleted or pod.lost:  # a lost node's pod is deleted too, though minutes later
            message = f"Pod {pod.name} was deleted in the background."
            raise Failure("UnexpectedObjectDeletion", message, recoverable=True, origin="system")
        if pod.phase != "Failed":
            return pod.phase == "Succeeded"
        raise failure_of(pod)


def failure_of(pod: Pod) -> JobFailed:
    """What Flyte makes of a Failed pod."""
    code = pod.exit_codes[-1] if pod.exit_codes else "unknown"
    message = f"Pod {pod.name} terminated with exit code {code}. Its log ends:\n{pod.log()[-2048:]}"
    if pod.oom_killed:
        return JobFailed("OOMKilled", message, recoverable=True)
    return JobFailed("Interrupted", message, recoverable=True, origin="system")

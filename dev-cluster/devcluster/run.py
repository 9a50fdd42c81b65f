"""A handle on one execution."""

import threading
import time
from collections.abc import Callable

from flyteidl.core.literals_pb2 import LiteralMap

from devcluster.backend.records import Attempt, Execution, Outcome
from devcluster.backend.scope import Scope
from devcluster.backend.workflow import as_failure
from devcluster.errors import Refused
from devcluster.node.pod import Pod
from devcluster.waiting import wait_until


class Run:
    def __init__(self, execution: Execution, work: Callable[[Scope], LiteralMap]) -> None:
        self.execution = execution
        self.outcome: Outcome | None = None
        self.started = time.time()
        self.ended: float | None = None
        self._scope = Scope()
        threading.Thread(target=self._run, args=[work], name=execution.name, daemon=True).start()

    def pod(self, name: str = "pod", timeout: float = 60, attempt: int | None = None) -> Pod:
        """Wait for a pod of the newest attempt, or of the given one. After `evict`, wait for the replacement."""

        def find() -> Pod | None:
            over, attempts = self.outcome is not None, self.execution.attempts
            index = len(attempts) - 1 if attempt is None else attempt
            if 0 <= index < len(attempts) and (pod := attempts[index].pods.get(name)):
                going = (pod.deleted or pod.evicted) and pod.replaceable
                return None if going and not attempts[index].finished else pod
            if over:
                raise LookupError(f"The run has ended without a pod {name!r}: {self.outcome}\n{self.logs()}")
            return None

        return wait_until(find, timeout, lambda: f"there is no pod {name!r}.\n{self.logs()}")

    def abort(self, cause: str = "The execution was aborted.") -> None:
        self._scope.abort(cause)

    def suspend(self, wait: bool = True, timeout: float = 120) -> None:
        """Take the pods of the running Kubeflow jobs away, as a queue does. With `wait`, return once they are gone."""
        jobs = self._kubeflow_jobs()
        for job in jobs:
            job.suspended = True

        def done(job: Attempt) -> bool:
            taken = [pod.lost or (pod.deleted and (pod.ended.is_set() or not wait)) for pod in job.pods.copy().values()]
            return bool(job.finished or job.conditions.end or (job.conditions.get("Suspended") and all(taken)))

        wait_until(lambda: all(map(done, jobs)) or None, timeout, lambda: f"pods are left.\n{self.logs()}")

    def resume(self) -> None:
        """New pods start in the same attempt, each once the old one of its name is gone."""
        jobs = self._kubeflow_jobs()
        for job in jobs:
            job.suspended = False
        wait_until(lambda: all(j.finished or not j.conditions.get("Suspended") for j in jobs) or None, 60, str)

    def logs(self) -> str:
        return "".join(f"--- {pod} ---\n{pod.log()}" for pod in self._pods())

    def wait(self, timeout: float = 120) -> Outcome:
        """Wait for the result, and for the pods that are being deleted to go."""

        def settled() -> Outcome | None:
            outcome = self.outcome
            return outcome if all(pod.ended.is_set() for pod in self._pods() if pod.deleted) else None

        return wait_until(settled, timeout, lambda: f"the run has not ended.\n{self.logs()}")

    def _kubeflow_jobs(self) -> list[Attempt]:
        jobs = [attempt for attempt in self.execution.attempts if "worker-0" in attempt.pods and not attempt.finished]
        if not jobs:
            raise Refused(f"Execution {self.execution.name} is not running a PyTorchJob or an MPIJob.")
        return jobs

    def _pods(self) -> list[Pod]:
        return [pod for attempt in self.execution.attempts for pod in attempt.all_pods]

    def _run(self, work: Callable[[Scope], LiteralMap]) -> None:
        try:
            outcome = Outcome(work(self._scope), None, self.execution.attempts)
        except Exception as error:
            outcome = Outcome(None, as_failure(error), self.execution.attempts)
        self.ended, self.outcome = time.time(), outcome

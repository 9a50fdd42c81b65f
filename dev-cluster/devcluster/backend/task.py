"""Runs one task node: the cache, attempts, timeouts and both retry budgets."""

import dataclasses
import hashlib
import itertools
import re
from collections.abc import Callable, Mapping

from flyteidl.core.dynamic_job_pb2 import DynamicJobSpec
from flyteidl.core.literals_pb2 import Literal, LiteralMap
from flyteidl.core.tasks_pb2 import TaskTemplate
from flyteidl.core.workflow_pb2 import Node

from devcluster.backend.job import Job, SinglePod
from devcluster.backend.kubeflow import MPIJob, PyTorchJob
from devcluster.backend.podspec import pod_spec_of
from devcluster.backend.records import Attempt, Execution, NodeRecord
from devcluster.backend.rendering import render
from devcluster.backend.results import read_result
from devcluster.backend.scope import Scope
from devcluster.errors import ABORTED, Failure, Refused

KUBEFLOW_JOBS: dict[str, type[PyTorchJob | MPIJob]] = {"pytorch": PyTorchJob, "mpi": MPIJob}
TASK_TYPES = {"python-task", "container", "raw-container", "sidecar", "dynamic-task", *KUBEFLOW_JOBS}
MAX_NAME_LENGTH = 50  # leaves room for "-worker-123" in a host name


@dataclasses.dataclass
class TaskNode:
    execution: Execution
    node_id: str
    node: Node
    template: TaskTemplate
    record: NodeRecord
    run_futures: Callable[[DynamicJobSpec, str, Scope], LiteralMap]
    env: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def run(self, scope: Scope) -> LiteralMap:
        if self.template.type not in TASK_TYPES or self.template.metadata.is_eager:
            kind = "eager" if self.template.metadata.is_eager else self.template.type
            raise Refused(f"The dev-cluster does not run {kind} tasks, only python-task, pytorch and mpi.")
        cache, key = self.execution.platform.cache, self._cache_key()
        if key in cache and not self.execution.overwrite_cache:
            return cache[key]
        outputs = self._run_attempts(scope)
        if key:
            cache[key] = outputs
        return outputs

    def _run_attempts(self, parent: Scope) -> LiteralMap:
        timeout = self.node.metadata.timeout.ToTimedelta().total_seconds()
        retries = self.node.metadata.retries.retries or self.template.metadata.retries.retries
        budgets = {"user": retries, "system": self.execution.platform.system_retries}
        all_attempts = Scope(parent, 2 * timeout)
        attempt = None
        for number in itertools.count():
            all_attempts.check()
            attempt, scope = self._new_attempt(number, attempt), Scope(all_attempts, timeout)
            try:
                return self._run_attempt(attempt, scope)
            except Failure as failure:
                error = failure
                if failure.code == ABORTED and all_attempts.expired:
                    error = Failure("TimeoutExpired", f"The node's attempts took over {2 * timeout:g} s in all.")
                elif failure.code == ABORTED and scope.expired:
                    error = Failure("TimeoutExpired", f"The attempt took over {timeout:g} s.", recoverable=True)
                attempt.error = error
            finally:
                attempt.finished = True
            budgets[error.origin] -= 1
            if not error.recoverable or budgets[error.origin] < 0:
                break
        error.retries_exhausted = error.recoverable
        raise error

    def _new_attempt(self, number: int, previous: Attempt | None) -> Attempt:
        execution, base = self.execution, self.execution.platform.store.base
        name = f"{execution.name}-{self.node_id}-{number}"
        if len(name) > MAX_NAME_LENGTH or not re.fullmatch(r"[a-z][a-z0-9-]*", name):
            name = "f" + hashlib.sha256(name.encode()).hexdigest()[:16]
        data = execution.data_prefix(self.node_id)
        raw = f"{base}/data/{hashlib.sha256(name.encode()).hexdigest()[:2]}/{name}"
        checkpoint = previous.checkpoint_prefix if previous else None
        attempt = Attempt(name, number, self.template.id, data, f"{data}/{number}", raw, checkpoint)
        if previous is None:
            execution.platform.store.write(f"{data}/inputs.pb", self.record.inputs.SerializeToString())
        self.record.attempts.append(attempt)
        execution.attempts.append(attempt)
        return attempt

    def _run_attempt(self, attempt: Attempt, scope: Scope) -> LiteralMap:
        self._job(attempt).run(scope)
        result = read_result(self.execution.platform, self.template, attempt.output_prefix)
        if isinstance(result, DynamicJobSpec):
            return self.run_futures(result, f"{self.node_id}-{attempt.number}-", scope)
        return result

    def _job(self, attempt: Attempt) -> Job:
        spec = pod_spec_of(self.template, self.node.task_node.overrides)
        spec = dataclasses.replace(spec, env={**spec.env, **self.env})
        spec = render(spec, self.template, self.record.inputs, attempt, self.execution)
        if self.template.type in self.execution.platform.plugins:
            return KUBEFLOW_JOBS[self.template.type](self.execution, attempt, spec, self.template)
        return SinglePod(self.execution, attempt, spec)

    def _cache_key(self) -> str:
        task, node = self.template.metadata, self.node.metadata
        if not (node.cacheable if node.HasField("cacheable") else task.discoverable):
            return ""
        inputs = {
            name: Literal(hash=literal.hash) if literal.hash else literal
            for name, literal in self.record.inputs.literals.items()
            if name not in task.cache_ignore_input_vars
        }
        identity = self.template.id
        parts = [
            (identity.project, identity.domain, identity.name, node.cache_version or task.discovery_version),
            self.template.interface.SerializeToString(deterministic=True),
            LiteralMap(literals=inputs).SerializeToString(deterministic=True),
            self.env,  # tells the elements of an array apart
        ]
        return hashlib.sha256(repr(parts).encode()).hexdigest()

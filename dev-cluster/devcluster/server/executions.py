"""Starts executions, and reports on them and their nodes."""

import dataclasses
import datetime
import re
import threading
import time
from typing import Any

from flyteidl.admin import execution_pb2, node_execution_pb2, task_execution_pb2
from flyteidl.core import identifier_pb2
from flyteidl.core.literals_pb2 import LiteralMap
from flyteidl.core.workflow_pb2 import WorkflowTemplate

from devcluster.backend.records import Attempt, Execution, NodeRecord
from devcluster.backend.workflow import Graph, by_key, single_task_workflow
from devcluster.cluster import Cluster, new_name
from devcluster.errors import ABORTED, Failure, Refused
from devcluster.run import Run
from devcluster.server.registry import Registry
from devcluster.server.rpc import AlreadyExists, NotFound


@dataclasses.dataclass(frozen=True)
class Entry:
    id: Any
    spec: Any
    workflow: WorkflowTemplate
    inputs: LiteralMap
    run: Run

    @property
    def outputs(self) -> LiteralMap | None:
        return self.run.outcome.outputs if self.run.outcome else None

    def node(self, node_id: str) -> NodeRecord:
        if node_id not in self.run.execution.nodes:
            raise NotFound(f"Execution {self.id.name} has no node {node_id}, only {list(self.run.execution.nodes)}.")
        return self.run.execution.nodes[node_id]


class Executions:
    def __init__(self, cluster: Cluster, registry: Registry) -> None:
        self._cluster, self._registry = cluster, registry
        self._entries: dict[str, Entry] = {}
        self._lock = threading.Lock()

    def find(self, name: str) -> Entry:
        if name not in self._entries:
            raise NotFound(f"There is no execution {name}.")
        return self._entries[name]

    def CreateExecution(self, request: Any) -> Any:
        name, spec = request.name or new_name(), request.spec
        if not re.fullmatch(r"[a-z][a-z0-9-]{0,62}", name):
            raise Refused(f"{name!r} is no execution name. Use a-z, 0-9 and '-', begin with a letter, and stop at 63.")
        if spec.raw_output_data_config.output_location_prefix:
            raise Refused("The dev-cluster keeps all data in its own store. Leave the raw output prefix out.")
        inputs, env = dict(request.inputs.literals), {pair.key: pair.value for pair in spec.envs.values}
        if spec.launch_plan.resource_type == identifier_pb2.TASK:
            tasks = [self._registry.tasks.get(spec.launch_plan).closure.compiled_task.template]
            workflow, sub_workflows = single_task_workflow(tasks[0], inputs, None), []
        else:
            plan = self._registry.launch_plans.get(spec.launch_plan).spec
            compiled = self._registry.workflows.get(plan.workflow_id).closure.compiled_workflow
            workflow, sub_workflows = compiled.primary.template, [sub.template for sub in compiled.sub_workflows]
            tasks = [task.template for task in compiled.tasks]
            defaults = {key: p.default for key, p in plan.default_inputs.parameters.items() if p.HasField("default")}
            inputs = {**defaults, **inputs, **plan.fixed_inputs.literals}
        if missing := set(workflow.interface.inputs.variables) - set(inputs):
            raise Refused(f"{workflow.id.name} needs the inputs {sorted(missing)}.")
        execution = Execution(self._cluster.platform, request.project, request.domain, name, workflow.id.name, env)
        execution.overwrite_cache = spec.overwrite_cache
        identifier = identifier_pb2.WorkflowExecutionIdentifier(
            project=request.project, domain=request.domain, name=name
        )
        literals = LiteralMap(literals=inputs)
        with self._lock:
            if name in self._entries:
                raise AlreadyExists(f"There is an execution {name} already.")
            run = self._cluster.launch(Graph(execution, by_key(tasks), by_key(sub_workflows)), workflow, literals)
            self._entries[name] = Entry(identifier, spec, workflow, literals, run)
        return execution_pb2.ExecutionCreateResponse(id=identifier)

    def TerminateExecution(self, request: Any) -> Any:
        self.find(request.id.name).run.abort(request.cause)
        return execution_pb2.ExecutionTerminateResponse()

    def GetExecution(self, request: Any) -> Any:
        return _describe(self.find(request.id.name))

    def ListExecutions(self, request: Any) -> Any:
        entries = reversed(self._entries.copy().values())
        chosen = [
            e for e in entries if request.id.project in ("", e.id.project) and request.id.domain in ("", e.id.domain)
        ]
        return execution_pb2.ExecutionList(executions=map(_describe, chosen[: request.limit or None]))

    def GetExecutionData(self, request: Any) -> Any:
        entry = self.find(request.id.name)
        return execution_pb2.WorkflowExecutionGetDataResponse(full_inputs=entry.inputs, full_outputs=entry.outputs)

    def ListNodeExecutions(self, request: Any) -> Any:
        """Only the workflow's own nodes, not those inside sub-workflows and dynamic tasks."""
        entry, listing = self.find(request.workflow_execution_id.name), node_execution_pb2.NodeExecutionList()
        for node in [] if request.unique_parent_id else entry.workflow.nodes:
            if record := entry.run.execution.nodes.get(node.id):
                listing.node_executions.add(
                    id={"node_id": node.id, "execution_id": entry.id},
                    input_uri=f"{entry.run.execution.data_prefix(node.id)}/inputs.pb",
                    metadata={
                        "spec_node_id": node.id,
                        "is_array": node.HasField("array_node"),
                        "is_parent_node": node.HasField("workflow_node"),
                    },
                    closure={**_phase(record.ended is not None, record.error), **_times(record.started, record.ended)},
                )
        return listing

    def GetNodeExecutionData(self, request: Any) -> Any:
        record = self._node(request.id)
        return node_execution_pb2.NodeExecutionGetDataResponse(full_inputs=record.inputs, full_outputs=record.outputs)

    def ListTaskExecutions(self, request: Any) -> Any:
        node_id = request.node_execution_id
        attempts = [_describe_attempt(node_id, attempt) for attempt in self._node(node_id).attempts]
        return task_execution_pb2.TaskExecutionList(task_executions=attempts)

    def GetTaskExecution(self, request: Any) -> Any:
        node_id = request.id.node_execution_id
        return _describe_attempt(node_id, self._node(node_id).attempts[request.id.retry_attempt])

    def GetTaskExecutionData(self, request: Any) -> Any:
        record = self._node(request.id.node_execution_id)
        outputs = None if record.attempts[request.id.retry_attempt].error else record.outputs
        return task_execution_pb2.TaskExecutionGetDataResponse(full_inputs=record.inputs, full_outputs=outputs)

    def _node(self, identifier: Any) -> NodeRecord:
        return self.find(identifier.execution_id.name).node(identifier.node_id)


def _describe(entry: Entry) -> Any:
    outcome = entry.run.outcome
    error = outcome.error if outcome else None
    closure = {**_phase(outcome is not None, error), **_times(entry.run.started, entry.run.ended)}
    if error and error.code == ABORTED:
        closure["abort_metadata"] = {"cause": error.message}
    return execution_pb2.Execution(id=entry.id, spec=entry.spec, closure=closure)


def _describe_attempt(node_id: Any, attempt: Attempt) -> Any:
    closure = _phase(attempt.finished, attempt.error)
    if attempt.suspended and not attempt.finished:
        closure["phase"] = "QUEUED"
    if "error" in closure and attempt.error:
        closure["error"]["code"] = attempt.error.code
    identifier = {"task_id": attempt.task, "node_execution_id": node_id, "retry_attempt": attempt.number}
    return task_execution_pb2.TaskExecution(id=identifier, closure=closure)


def _phase(finished: bool, error: Failure | None) -> dict[str, Any]:
    if not finished or error is None:
        return {"phase": "SUCCEEDED" if finished else "RUNNING"}
    if error.code == ABORTED:
        return {"phase": "ABORTED"}
    code = f"RetriesExhausted|{error.code}" if error.retries_exhausted else error.code
    details = {"code": code, "message": error.message, "kind": error.origin.upper(), "worker": error.worker}
    return {"phase": "FAILED", "error": details}


def _times(started: float, ended: float | None) -> dict[str, Any]:
    start = datetime.datetime.fromtimestamp(started, datetime.timezone.utc)
    duration = datetime.timedelta(seconds=(ended or time.time()) - started)
    return {"created_at": start, "started_at": start, "updated_at": start + duration, "duration": duration}

"""Runs graphs of nodes: workflows, sub-workflows and the futures of dynamic tasks."""

import dataclasses
import time
import traceback
from collections.abc import Iterable, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any

from flyteidl.core.dynamic_job_pb2 import DynamicJobSpec
from flyteidl.core.identifier_pb2 import Identifier
from flyteidl.core.literals_pb2 import LiteralMap
from flyteidl.core.tasks_pb2 import TaskTemplate
from flyteidl.core.workflow_pb2 import Node, WorkflowMetadata, WorkflowTemplate

from devcluster.backend.array import array_size, index_variables, run_array
from devcluster.backend.bindings import START_NODE, producers, resolve
from devcluster.backend.records import Execution, NodeRecord
from devcluster.backend.scope import Scope
from devcluster.backend.task import TaskNode
from devcluster.errors import Failure, Refused

MAX_PARALLELISM = 25

Key = tuple[str, str, str, str]


def key_of(identifier: Identifier) -> Key:
    return identifier.project, identifier.domain, identifier.name, identifier.version


def by_key(templates: Iterable[Any]) -> dict[Key, Any]:
    return {key_of(template.id): template for template in templates}


def check_supported(workflow: WorkflowTemplate) -> None:
    if workflow.HasField("failure_node"):
        raise Refused(f"The dev-cluster does not run `on_failure` nodes. Remove the one in {workflow.id.name}.")
    for node in workflow.nodes:
        inner = node.array_node.node if node.HasField("array_node") else node
        if not inner.HasField("task_node") and not node.workflow_node.HasField("sub_workflow_ref"):
            raise Refused(
                f"Node {node.id} of {workflow.id.name} is a conditional, a gate or a launch plan. "
                "The dev-cluster runs only tasks, map tasks, dynamic tasks and sub-workflows."
            )


@dataclasses.dataclass(frozen=True)
class Graph:
    execution: Execution
    tasks: Mapping[Key, TaskTemplate]
    workflows: Mapping[Key, WorkflowTemplate]

    def run(self, workflow: WorkflowTemplate, inputs: LiteralMap, prefix: str, parent: Scope) -> LiteralMap:
        check_supported(workflow)
        store, scope = self.execution.platform.store, Scope(parent)
        outputs, waiting = {START_NODE: inputs}, {node.id: node for node in workflow.nodes}
        running: dict[Future[LiteralMap], str] = {}
        failures: list[Failure] = []
        with ThreadPoolExecutor(MAX_PARALLELISM) as pool:
            try:
                while True:
                    for node in [node for node in waiting.values() if _upstream(node) <= outputs.keys()]:
                        node_inputs = resolve(waiting.pop(node.id).inputs, outputs, store)
                        running[pool.submit(self._run_node, node, node_inputs, prefix + node.id, scope)] = node.id
                    if not running:
                        break
                    for future in wait(running, return_when=FIRST_COMPLETED).done:
                        node_id = running.pop(future)
                        try:
                            outputs[node_id] = future.result()
                        except Failure as failure:
                            if workflow.metadata.on_failure == WorkflowMetadata.FAIL_IMMEDIATELY:
                                raise
                            failures.append(failure)
            finally:
                scope.abort("Another node has failed.")
        if failures:
            raise failures[0]
        if waiting:
            raise Refused(f"Nodes {sorted(waiting)} wait for each other, or for nodes that do not exist.")
        return resolve(workflow.outputs, outputs, store)

    def _run_node(
        self, node: Node, inputs: LiteralMap, node_id: str, scope: Scope, env: Mapping[str, str] | None = None
    ) -> LiteralMap:
        scope.check()
        record = self.execution.nodes[node_id] = NodeRecord(inputs)
        try:
            if node.HasField("task_node"):
                template = _find(self.tasks, node.task_node.reference_id)
                task = TaskNode(self.execution, node_id, node, template, record, self._run_futures, env or {})
                record.outputs = task.run(scope)
            elif node.HasField("array_node"):
                record.outputs = self._run_array(node, inputs, node_id, scope)
            else:
                workflow = _find(self.workflows, node.workflow_node.sub_workflow_ref)
                record.outputs = self.run(workflow, inputs, f"{node_id}-0-", scope)
            return record.outputs
        except Exception as error:
            record.error = as_failure(error)
            raise record.error from error.__cause__
        finally:
            record.ended = time.time()

    def _run_array(self, node: Node, inputs: LiteralMap, node_id: str, scope: Scope) -> LiteralMap:
        array = node.array_node

        def run_element(index: int, scope: Scope) -> LiteralMap:
            return self._run_node(array.node, inputs, f"{node_id}-0-n{index}", scope, index_variables(index))

        template = _find(self.tasks, array.node.task_node.reference_id)
        return run_array(array, template, array_size(array, inputs, self.execution.platform.store), run_element, scope)

    def _run_futures(self, futures: DynamicJobSpec, prefix: str, scope: Scope) -> LiteralMap:
        tasks, workflows = {**self.tasks, **by_key(futures.tasks)}, {**self.workflows, **by_key(futures.subworkflows)}
        workflow = WorkflowTemplate(id=Identifier(name="a dynamic task"), nodes=futures.nodes, outputs=futures.outputs)
        return Graph(self.execution, tasks, workflows).run(workflow, LiteralMap(), prefix, scope)


def as_failure(error: Exception) -> Failure:
    if isinstance(error, Failure):
        return error
    if isinstance(error, Refused):
        return Failure("Refused", str(error))
    return Failure("DevClusterError", "".join(traceback.format_exception(error)), origin="system")


def single_task_workflow(template: TaskTemplate, inputs: Iterable[str], timeout: float | None) -> WorkflowTemplate:
    """Flyte gives this node no timeout, whatever the task's own is."""

    def promises(node_id: str, names: Iterable[str]) -> list[dict[str, Any]]:
        return [{"var": name, "binding": {"promise": {"node_id": node_id, "var": name}}} for name in names]

    node = Node(id="n0", inputs=promises(START_NODE, inputs), task_node={"reference_id": template.id})
    node.metadata.timeout.FromMilliseconds(int(1000 * (timeout or 0)))
    outputs = promises(node.id, template.interface.outputs.variables)
    return WorkflowTemplate(id=template.id, interface=template.interface, nodes=[node], outputs=outputs)


def _upstream(node: Node) -> set[str]:
    return {*node.upstream_node_ids, *(name for binding in node.inputs for name in producers(binding.binding))}


def _find(templates: Mapping[Key, Any], identifier: Identifier) -> Any:
    if key_of(identifier) not in templates:
        raise Refused(f"{identifier.name} (version {identifier.version}) is not registered. Register it first.")
    return templates[key_of(identifier)]

"""Registered tasks, workflows and launch plans."""

import re
from typing import Any

from flyteidl.admin import launch_plan_pb2, task_pb2, workflow_pb2
from flyteidl.core.identifier_pb2 import Identifier

from devcluster.backend.workflow import Key, check_supported, key_of
from devcluster.errors import Refused
from devcluster.server.rpc import AlreadyExists, NotFound


class Table:
    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._entities: dict[Key, Any] = {}

    def add(self, entity: Any) -> None:
        known = self._entities.setdefault(key_of(entity.id), entity)
        if known is entity:
            return
        name = f"The {self._kind} {entity.id.name} is registered as version {entity.id.version} already"
        raise AlreadyExists(f"{name}.") if known == entity else Refused(f"{name}, but differs. Use a new version.")

    def get(self, identifier: Identifier) -> Any:
        if key_of(identifier) not in self._entities:
            raise NotFound(f"There is no {self._kind} {'/'.join(key_of(identifier))}.")
        return self._entities[key_of(identifier)]

    def newest_first(self, request: Any) -> list[Any]:
        wanted = re.fullmatch(r"eq\(version,(.*)\)", request.filters)
        if request.filters and not wanted:
            raise Refused(f"The dev-cluster cannot filter by {request.filters!r}, only by version.")
        found = [
            entity
            for (project, domain, name, version), entity in reversed(self._entities.copy().items())
            if (project, domain) == (request.id.project, request.id.domain)
            and request.id.name in ("", name)
            and (not wanted or wanted[1] == version)
        ]
        return found[: request.limit or None]


class Registry:
    def __init__(self) -> None:
        self.tasks, self.workflows, self.launch_plans = Table("task"), Table("workflow"), Table("launch plan")

    def CreateTask(self, request: Any) -> Any:
        request.spec.template.id.CopyFrom(request.id)
        self.tasks.add(task_pb2.Task(id=request.id, closure={"compiled_task": {"template": request.spec.template}}))
        return task_pb2.TaskCreateResponse()

    def CreateWorkflow(self, request: Any) -> Any:
        spec = request.spec
        spec.template.id.CopyFrom(request.id)
        tasks = {}
        for template in (spec.template, *spec.sub_workflows):
            check_supported(template)
            for node in template.nodes:
                inner = node.array_node.node if node.HasField("array_node") else node
                if inner.HasField("task_node"):
                    task = self.tasks.get(inner.task_node.reference_id)
                    tasks[key_of(task.id)] = task.closure.compiled_task
        compiled = {
            "primary": {"template": spec.template},
            "sub_workflows": [{"template": template} for template in spec.sub_workflows],
            "tasks": tasks.values(),
        }
        self.workflows.add(workflow_pb2.Workflow(id=request.id, closure={"compiled_workflow": compiled}))
        return workflow_pb2.WorkflowCreateResponse()

    def CreateLaunchPlan(self, request: Any) -> Any:
        spec = request.spec
        interface = self.workflows.get(spec.workflow_id).closure.compiled_workflow.primary.template.interface
        closure = {"expected_inputs": spec.default_inputs, "expected_outputs": interface.outputs}
        self.launch_plans.add(launch_plan_pb2.LaunchPlan(id=request.id, spec=spec, closure=closure))
        return launch_plan_pb2.LaunchPlanCreateResponse()

    def UpdateLaunchPlan(self, request: Any) -> Any:
        schedule = self.launch_plans.get(request.id).spec.entity_metadata.schedule
        if request.state == launch_plan_pb2.ACTIVE and schedule.WhichOneof("ScheduleExpression"):
            raise Refused("The dev-cluster has no scheduler. Register the launch plan without activating it.")
        return launch_plan_pb2.LaunchPlanUpdateResponse()

    def GetTask(self, request: Any) -> Any:
        return self.tasks.get(request.id)

    def GetWorkflow(self, request: Any) -> Any:
        return self.workflows.get(request.id)

    def GetLaunchPlan(self, request: Any) -> Any:
        return self.launch_plans.get(request.id)

    def ListTasks(self, request: Any) -> Any:
        return task_pb2.TaskList(tasks=self.tasks.newest_first(request))

    def ListWorkflows(self, request: Any) -> Any:
        return workflow_pb2.WorkflowList(workflows=self.workflows.newest_first(request))

    def ListLaunchPlans(self, request: Any) -> Any:
        return launch_plan_pb2.LaunchPlanList(launch_plans=self.launch_plans.newest_first(request))

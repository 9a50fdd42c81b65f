"""The task class behind every config: it puts the agent in front of the task's command."""

from __future__ import annotations

import copy
import dataclasses
import hashlib
import inspect
import sys
from collections.abc import Callable
from typing import Any

from flyteidl.plugins.kubeflow import pytorch_pb2
from flytekit import FlyteContext, FlyteContextManager, PodTemplate, PythonFunctionTask, TaskMetadata
from flytekit.configuration import SerializationSettings
from flytekit.core.pod_template import PRIMARY_CONTAINER_DEFAULT_NAME
from flytekit.core.python_function_task import AsyncPythonFunctionTask
from flytekit.core.utils import _serialize_pod_spec
from flytekit.extend import TaskPlugins
from flytekit.models.literals import LiteralMap
from flytekit.models.task import Container, K8sObjectMetadata, K8sPod

from .. import supervisor
from ..adapters.flyte1.task_use import OVERRIDE_MARK
from ..settings.job import JobRequest
from . import inspection, job_pods, kubeflow, local, overrides, pod_needs
from .command import SupervisedContainer, arrange
from .elastic_torch import ElasticTorch
from .guarded import Guarded
from .options import Supervision
from .safe_horovod import SafeHorovod

_TASK_TYPES = {"single": "python-task", "pytorch": "pytorch", "mpi": "mpi"}


class SupervisedTask(PythonFunctionTask[Any]):
    pod_template: PodTemplate | None
    shared_memory: bool | str | None
    # For a task that was pickled without them.
    _declared_template: PodTemplate | None = None
    _declared_memory: bool | str | None = None

    def __init__(self, task_config: Supervision, task_function: Callable[..., Any], **kwargs: Any) -> None:
        if kwargs.get("execution_mode", self.ExecutionBehavior.DEFAULT) != self.ExecutionBehavior.DEFAULT:
            raise ValueError(
                f"{type(task_config).__name__} cannot be the config of a @dynamic, which only builds a workflow. "
                "Give it to a @task that the @dynamic calls"
            )
        super().__init__(task_config, task_function, **kwargs)
        # Flyte links the report's deck only if this is set. It does not switch on flytekit's own decks.
        self._metadata: TaskMetadata = dataclasses.replace(self.metadata, generates_deck=True)
        self._declared_template, self._declared_memory = self.pod_template, self.shared_memory
        self._configure()

    def _configure(self) -> None:
        """Sets all that follows from the config. Raises ValueError."""
        self.job: JobRequest = self.task_config.request()
        self.task_config.refuse_on_flyte1()
        self._task_type = _TASK_TYPES[self.job.layout]
        self._task_type_version = 0 if self.job.layout == "single" else 1
        self.shared_memory = self._shared_memory_beside(self._declared_template)
        self.pod_template = _with_grace_period(self._declared_template, self.job)

    def _shared_memory_beside(self, template: PodTemplate | None) -> bool | str | None:
        if self._declared_memory or not getattr(self.task_config, "increase_shared_mem", False):
            return self._declared_memory
        return None if pod_needs.mounts_shared_memory(template) else True

    def variant(self, config: Supervision, template: PodTemplate | None) -> SupervisedTask:
        """The task for a node with this config, and with `template` in place of its own. It runs the same function."""
        if (
            config is self.task_config
            and self._shared_memory_beside(template or self.pod_template) == self.shared_memory
        ):
            return self
        task = copy.copy(self)
        task._task_config, task._declared_template = config, template or self._declared_template
        task.reset_command_fn()
        task._configure()
        # Functions and sets do not print the same in every process, and the command names them.
        fields = dataclasses.replace(config, health_checks=(), skip_checks=None)
        digest = hashlib.sha256(repr((fields, task.job.agent_command(), template)).encode()).hexdigest()
        task._name = f"{self.name}{OVERRIDE_MARK}{digest[:8]}"
        return task

    def fitted(self, template: PodTemplate) -> PodTemplate | None:
        """A node's template, with what the task's own would have got."""
        lengthened = _with_grace_period(template, self.job)
        return lengthened if self.job.layout == "single" else job_pods.template_for(self.job.layout, lengthened)

    def replica_of_ranks(self) -> Any:
        """The `Worker` whose image and resources the ranks' pods have, in a config that has one."""
        return None

    def launcher_command(self) -> list[str]:
        return self.job.launcher_command()

    def get_command(self, settings: SerializationSettings) -> list[str]:
        plain = super().get_command(settings)
        if "flytekit.core.legacy_map_task.MapTaskResolver" in plain:
            raise ValueError(
                f"{self.name} cannot run in the legacy map task, whose items share one output prefix. "
                "Use `from flytekit import map_task`"
            )
        return arrange(plain, self.job.agent_command(), self.launcher_command())

    def _get_container(self, settings: SerializationSettings) -> Container:
        # The operator turns an MPIJob's workers into `sleep` unless their container has a `command`.
        as_command = self.job.layout == "mpi"
        plain = super()._get_container(settings)
        return SupervisedContainer(plain, self.job.agent_command(), self.launcher_command(), as_command=as_command)

    def get_container(self, settings: SerializationSettings) -> Container | None:
        return super().get_container(settings) if self.job.layout == "single" else None

    def get_k8s_pod(self, settings: SerializationSettings) -> K8sPod | None:
        """Only a whole pod can give the pods of a Kubeflow job a label, or their own names."""
        if self.job.layout == "single":
            return super().get_k8s_pod(settings)
        template = job_pods.template_for(self.job.layout, self.pod_template)
        return K8sPod(
            pod_spec=_serialize_pod_spec(template, self._get_container(settings), settings),
            metadata=K8sObjectMetadata(labels=template.labels, annotations=template.annotations),
        )

    def get_config(self, settings: SerializationSettings) -> dict[str, str] | None:
        config = super().get_config(settings) or {}
        if self.job.layout == "single":
            return config
        return {"primary_container_name": PRIMARY_CONTAINER_DEFAULT_NAME, **config}

    def get_custom(self, settings: SerializationSettings) -> dict[str, Any] | None:
        if self.job.layout == "single":
            return None
        return kubeflow.pytorch_job(self.job, self.task_config.run_policy, pytorch_pb2)

    def _is_supervised(self) -> bool:
        """A task that one of several ranks calls runs in that rank. A guarded process has no ranks to offer."""
        if self.job.launcher == "single":
            return supervisor.is_present() and not supervisor.is_guard()
        return supervisor.runs_several_ranks()

    def _tool_that_needs_this_process(self) -> str | None:
        """A mock must record its calls, and a debugger must stop, in the caller. A task of one process can oblige."""
        return inspection.tool_in_use() if self.job.launcher == "single" else None

    def dispatch_execute(self, ctx: FlyteContext, input_literal_map: LiteralMap) -> Any:
        # flytekit.testing puts a function of its own on the instance, and leaves the class's method there afterwards.
        is_mocked = not inspect.ismethod(self.execute)
        if self._is_supervised() or is_mocked:
            return super().dispatch_execute(ctx, input_literal_map)
        if tool := self._tool_that_needs_this_process():
            print(
                f"[multigpu] {self.name} runs in this process, without limits, for the sake of {tool}.", file=sys.stderr
            )
            return super().dispatch_execute(ctx, input_literal_map)
        return local.run(self, self.job, self.launcher_command(), ctx, input_literal_map)

    def execute(self, **kwargs: Any) -> Any:
        """Outside a rank this is reached only by a local `map_task`, which passes Python values."""
        if self._is_supervised() or self._tool_that_needs_this_process():
            return super().execute(**kwargs)
        ctx = FlyteContextManager.current_context()
        return local.to_values(self, ctx, self.dispatch_execute(ctx, local.to_literals(self, ctx, kwargs)))


class AsyncGuardedTask(SupervisedTask, AsyncPythonFunctionTask[Any]):
    """flytekit takes one class for each config, and wants an async one for a coroutine function."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        function: Callable[..., Any] | None = args[1] if args[1:] else kwargs.get("task_function")
        if function is None or inspect.iscoroutinefunction(function):
            return super().__new__(cls)
        return SupervisedTask(*args, **kwargs)


def _with_grace_period(template: PodTemplate | None, job: JobRequest) -> PodTemplate | None:
    """A period that the user chose stays. A template is added only where Kubernetes' default is too short."""
    if (needed := pod_needs.longer_grace_period(job)) is None:
        return template
    template = copy.deepcopy(template) or PodTemplate()
    if template.pod_spec is not None and template.pod_spec.termination_grace_period_seconds is None:
        template.pod_spec.termination_grace_period_seconds = needed
    return template


TaskPlugins.register_pythontask_plugin(ElasticTorch, SupervisedTask)
TaskPlugins.register_pythontask_plugin(SafeHorovod, SupervisedTask)
TaskPlugins.register_pythontask_plugin(Guarded, AsyncGuardedTask)
overrides.install()

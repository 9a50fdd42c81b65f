"""The task class behind every config on Flyte 2: it puts the agent in front of `a0`."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import flyte
from flyte.extend import AsyncFunctionTaskTemplate, TaskPluginRegistry
from flyte.models import SerializationContext

from ... import supervisor
from ...redaction.sources import SECRET_NAMES_VARIABLE
from ...settings.job import JobRequest
from .. import pod_needs
from ..options import Supervision
from . import job_kind, jobset
from .job_kind import JobKind

SCHEDULERS: dict[str, Callable[[Any, JobRequest, Any], JobKind]] = {
    "kubeflow": job_kind.pytorch_job,
    "jobset": jobset.clustered_task,
}
"""For a job of several pods. Each gets the config, its request and the task, and raises ValueError to refuse."""

_FITTED = ("resources", "pod_template", "env_vars")


@dataclass(kw_only=True)
class SupervisedTemplate(AsyncFunctionTaskTemplate[Any, Any, Any]):
    """`override` makes a new one from this one's fields, so everything here follows from those."""

    plugin_config: Any
    debuggable: bool = False
    fitted: dict[str, tuple[Any, Any]] = field(default_factory=dict, repr=False)
    """For each field that the config adds to: what the task's author gave, and what became of it."""

    def __post_init__(self) -> None:
        super().__post_init__()  # type: ignore[no-untyped-call]
        self._refuse_what_cannot_work()
        config = self.plugin_config
        job = config.request()
        is_one_pod = job.layout == "single"
        self.kind = job_kind.ONE_POD if is_one_pod else SCHEDULERS[config.scheduler](config, job, self)
        self.job: JobRequest = dataclasses.replace(job, layout=self.kind.layout)
        self.task_type, self.task_type_version = self.kind.task_type, self.kind.version
        self.report = True  # Or the console would not link it.
        for name, (given, result) in self.fitted.items():
            if getattr(self, name) is result:
                setattr(self, name, given)
        given = {name: getattr(self, name) for name in _FITTED}
        self.resources, self.pod_template, self.env_vars = self._resources(), self._template(), self._variables()
        self.fitted = {name: (value, getattr(self, name)) for name, value in given.items()}

    def container_args(self, serialize_context: SerializationContext) -> list[str]:
        from ...adapters.flyte2 import internals

        if internals.WRAPPER_VARIABLE in (self.env_vars or {}):
            raise ValueError(
                f"{self.name} cannot run under {internals.WRAPPER_VARIABLE}, which would take each rank away from its "
                "agent. Profile from within the task, as with torch.profiler"
            )
        plain = super().container_args(serialize_context)
        return [*self.job.agent_command(), *self.job.launcher_command(), *plain]

    def custom_config(self, sctx: SerializationContext) -> dict[str, Any]:
        return self.kind.custom

    async def execute(self, *args: Any, **kwargs: Any) -> Any:
        if flyte.ctx().mode != "local" or self._is_supervised():
            return await super().execute(*args, **kwargs)
        from . import local

        return await local.run(self, *args, **kwargs)

    def _is_supervised(self) -> bool:
        """A `Guarded` task has no ranks to offer to a task that it calls."""
        return supervisor.is_present() if self.job.launcher == "single" else supervisor.runs_several_ranks()

    def _refuse_what_cannot_work(self) -> None:
        config, kind = self.plugin_config, type(self.plugin_config).__name__
        if not isinstance(config, Supervision):
            raise ValueError(
                f"{self.name} is declared with this package's config, and cannot take {kind}. Declare a second task"
            )
        config.refuse_on_flyte2()
        if self.reusable is not None:
            raise ValueError(
                f"{kind} cannot be reusable: its pods are checked, serve one attempt and end with its verdict. "
                "Remove `reusable`"
            )
        environment = self.parent_env() if self.parent_env else None
        declared = list(getattr(environment.plugin_config, "health_checks", ())) if environment else None
        if declared is not None and (added := [check for check in config.health_checks if check not in declared]):
            raise ValueError(
                f"override(plugin_config=...) cannot add the health check {getattr(added[0], '__name__', added[0])} to "
                f"{self.name}, because a pod loads checks from the task as it was declared. Add it there: an override "
                "may leave checks out"
            )

    def _resources(self) -> flyte.Resources | None:
        has_own = (self.resources and self.resources.shm) or (
            not isinstance(self.pod_template, str) and pod_needs.mounts_shared_memory(self.pod_template)
        )
        if has_own or not getattr(self.plugin_config, "increase_shared_mem", False):
            return self.resources
        return dataclasses.replace(self.resources or flyte.Resources(), shm="auto")

    def _template(self) -> flyte.PodTemplate | str | None:
        """One that is given by name is the cluster's, and nothing can be added to it."""
        grace_period, is_job = pod_needs.longer_grace_period(self.job), self.job.layout != "single"
        if isinstance(self.pod_template, str) or not (grace_period or is_job):
            return self.pod_template
        template = copy.copy(self.pod_template) or flyte.PodTemplate()
        if is_job:
            pod_needs.keep_sidecar_out(template)
        if grace_period and getattr(template.pod_spec, "termination_grace_period_seconds", None) is None:
            return template.with_termination_grace_period(grace_period)
        return template

    def _variables(self) -> dict[str, str] | None:
        """A secret's variable can have any name, so the agent is told which to hide."""
        secrets = self.secrets if isinstance(self.secrets, list | tuple) else [self.secrets] if self.secrets else []
        names = [(flyte.Secret(each) if isinstance(each, str) else each).as_env_var for each in secrets]
        added = {SECRET_NAMES_VARIABLE: ",".join(filter(None, names))} if any(names) else {}
        added |= self.plugin_config.variables()
        return {**added, **(self.env_vars or {})} if added else self.env_vars


def register(config: type) -> None:
    TaskPluginRegistry.register(config, SupervisedTemplate)

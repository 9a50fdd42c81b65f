"""Puts the explanation together, and into words or JSON."""

from __future__ import annotations

import math
import re
import shlex
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from google.protobuf.json_format import MessageToDict

from .. import variables as all_variables
from ..settings import platform
from ..settings.job import FLYTE2_COMMAND, JobRequest
from ..settings.values import format_duration
from ..system.wording import aligned
from . import advice
from .fault_times import FaultTime, fault_times, worst_case
from .loading import CannotExplain, serialize
from .pods import Json, Pods, base_container, custom_of, pods_of, variables_of
from .sources import Setting, Variables, settings_in_force

JSON_VERSION = 1
_KINDS = {"single": "a plain pod", "pytorch": "a PyTorchJob", "mpi": "an MPIJob", "jobset": "a JobSet"}
_WIDTH = 116


@dataclass(frozen=True)
class Explanation:
    """What `flyte-multigpu explain` has found out about a task."""

    task: str
    config: str
    task_type: str
    job: JobRequest
    pods: list[Pods]
    run_policy: Json
    settings: list[Setting]
    fault_times: list[FaultTime]
    worst_case: float
    restarts_are_total: bool
    warnings: list[str]

    def document(self) -> Json:
        return {
            "version": JSON_VERSION,
            "task": self.task,
            "config": self.config,
            "task_type": self.task_type,
            "pods": [{"role": pods.role, "count": pods.count, "spec": pods.spec} for pods in self.pods],
            "run_policy": self.run_policy,
            "settings": [asdict(setting) for setting in self.settings],
            "deadlines": [
                {
                    "fault": each.fault,
                    "noticed_seconds": _finite(each.noticed),
                    "verdict_seconds": _finite(each.verdict),
                }
                for each in self.fault_times
            ],
            "worst_case_seconds": _finite(self.worst_case),
            "warnings": self.warnings,
        }

    def text(self) -> str:
        scope = "for one attempt" if self.restarts_are_total else "from one checkpoint to a newer one"
        faults = [(each.fault, _span(each.noticed), _span(each.verdict)) for each in self.fault_times]
        policy = ", ".join(f"{name} {value}" for name, value in self.run_policy.items()).replace("CLEANPOD_POLICY_", "")
        lines = [
            f"{self.task}: {self.config}, as {_KINDS[self.job.layout]} (Flyte task type {self.task_type})",
            f"  {_world(self.job)}",
            *([f"  Run policy: {policy}"] if policy else []),
            *(line for pods in self.pods for line in ("", *_describe(pods))),
            "",
            *aligned([("SETTING", "VALUE", "SOURCE"), *((row.name, row.value, row.source) for row in self.settings)]),
            "",
            *aligned([("FAULT", "NOTICED AFTER", "VERDICT, IF EVERY RESTART MEETS IT AGAIN"), *faults]),
            f"Worst case {scope}, in waits for pods, stalls and stops: {_span(self.worst_case)}",
            "",
            *(textwrap.fill(f"Warning: {text}", _WIDTH, subsequent_indent="  ") for text in self.warnings),
            *([] if self.warnings else ["No warnings."]),
        ]
        return "\n".join(lines)


def explain(task: Any, environ: Mapping[str, str], base: Json | None = None) -> Explanation:
    """`environ` and `base`, a PodTemplate's pod spec, stand in for the cluster. Raises CannotExplain."""
    template, config, image_variables = serialize(task)
    pods = pods_of(template, base)
    in_image = image_variables.get(pods[0].container["image"], {})
    variables = Variables(
        [
            ("the image", {name: _unquoted(text) for name, text in in_image.items()}),
            ("this shell", environ),
            ("the PodTemplate", variables_of(base_container(base or {}))),
            ("the task's environment", variables_of(pods_of(template)[0].container)),
        ]
    )
    try:
        settings = platform.resolve(task.job, variables.values)
    except platform.SettingError as error:
        raise CannotExplain(f"Every pod would fail with SetupError: {error}.") from None
    custom = custom_of(template)
    return Explanation(
        task=task.name,
        config=type(config).__name__,
        task_type=template.type,
        job=task.job,
        pods=pods,
        run_policy=MessageToDict(custom.run_policy, preserving_proto_field_name=True) if custom else {},
        settings=settings_in_force(settings, variables),
        fault_times=fault_times(settings),
        worst_case=worst_case(settings),
        restarts_are_total=settings.max_restarts_is_total or not settings.max_restarts,
        warnings=[
            *advice.warnings(template, pods, settings, config),
            *all_variables.problems(variables.values),
        ],
    )


def _unquoted(text: object) -> str:
    """An image's values are written as a Dockerfile reads them."""
    quoted = re.fullmatch(r'"(.*)"', str(text))
    return re.sub(r"\\(.)", r"\1", quoted[1]) if quoted else str(text)


def _finite(seconds: float) -> float | None:
    return seconds if math.isfinite(seconds) else None


def _span(seconds: float) -> str:
    if math.isinf(seconds):
        return "no limit"
    if seconds < 120:
        return format_duration(seconds)
    minutes, rest = divmod(math.ceil(seconds), 60)
    parts = {"h": minutes // 60, "min": minutes % 60, "s": rest}
    return " ".join(f"{amount} {unit}" for unit, amount in parts.items() if amount)


def _world(job: JobRequest) -> str:
    pods = f"{job.min_pods} to {job.max_pods}" if job.min_pods < job.max_pods else str(job.min_pods)
    ranks = "one for each GPU" if job.ranks_per_pod == "auto" else job.ranks_per_pod
    return f"Pods with ranks: {pods}. Ranks in each: {ranks}." + (f" Spare pods: {job.spares}." if job.spares else "")


def _describe(pods: Pods) -> list[str]:
    container = pods.container
    resources = "; ".join(
        f"{part} {', '.join(f'{name}={amount}' for name, amount in sorted(amounts.items()))}"
        for part, amounts in sorted(container.get("resources", {}).items(), reverse=True)
        if amounts and isinstance(amounts, dict)
    )
    mounts = ", ".join(mount["mountPath"] for mount in container.get("volumeMounts", []))
    return [
        f"{pods.count} x {pods.role}",
        f"  image      {container['image']}",
        f"  resources  {resources or 'the platform defaults'}",
        f"  policy     restart {pods.spec['restartPolicy']}, grace period {pods.grace_period} s",
        *([f"  mounts     {mounts}"] if mounts else []),
        "  command    " + _command([*container.get("command", []), *container["args"]]).replace("\n", "\n" + " " * 13),
    ]


def _command(words: Sequence[str]) -> str:
    """A line for each program."""
    steps: list[list[str]] = []
    for word in words:
        if not steps or word in ("pyflyte-fast-execute", "horovodrun", "pyflyte-execute", FLYTE2_COMMAND):
            steps.append([])
        steps[-1].append(word if re.fullmatch(r"\{\{\.\w+\}\}|<.*>", word) else shlex.quote(word))
    wrapper = textwrap.TextWrapper(_WIDTH - 13, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)
    return "\n".join(wrapper.fill(" ".join(step)) for step in steps)

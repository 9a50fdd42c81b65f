"""Each setting in force, and who chose it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..settings import platform
from ..settings.job import JobRequest
from ..settings.platform import PREFIX, Settings
from ..settings.timeouts import TIMEOUT_NAMES, ResolvedTimeouts, to_seconds
from ..settings.values import format_duration, unquoted
from ..variables import problems

_DEFAULT = "default"
_AUTHOR = "the task's config"


@dataclass(frozen=True)
class Setting:
    name: str
    value: str
    source: str


class Variables:
    """A pod's `FLYTE_MULTIGPU_*` variables. Of the places that set one, the last wins."""

    def __init__(self, places: Sequence[tuple[str, Mapping[str, str]]]) -> None:
        self.values: dict[str, str] = {}
        self._places: dict[str, str] = {}
        for place, values in places:
            for name in (name for name in values if name.startswith(PREFIX)):
                self.values[name], self._places[name] = unquoted(str(values[name])), place

    def source(self, name: str) -> str | None:
        return f"{name} in {self._places[name]}" if self.values.get(name) else None


def settings_in_force(settings: Settings, variables: Variables) -> list[Setting]:
    job = settings.job

    def setting(name: str, value: object, chosen: object) -> Setting:
        source = _AUTHOR if chosen is not None else variables.source(PREFIX + name.upper())
        return Setting(name, str(value), source or _DEFAULT)

    restarts = setting("max_restarts", settings.max_restarts, job.max_restarts)
    if job.launcher == "single" and job.max_restarts is None:  # The variable does not apply.
        restarts = Setting("max_restarts", str(settings.max_restarts), _DEFAULT)
    report_only = setting("report_only", settings.report_only, job.report_only)
    if platform.forces_report_only(variables.values):
        report_only = Setting("report_only", "True", f"{variables.source(platform.FORCE_REPORT_ONLY)}, over any task")
    rows = [
        *(_timeout(name, settings.timeouts, job, variables) for name in TIMEOUT_NAMES),
        restarts,
        report_only,
        setting("start_method", settings.start_method, job.start_method),
        setting("skip_checks", ", ".join(settings.skip_checks) or "none", job.skip_checks),
    ]
    if job.launcher != "single" and (job.numa_binding or variables.source(f"{PREFIX}NUMA_BINDING")):
        rows.append(setting("numa_binding", settings.numa_binding, job.numa_binding))
    if job.auto_resume is not None or variables.source(f"{PREFIX}AUTO_RESUME"):
        rows.append(setting("auto_resume", settings.auto_resume, job.auto_resume))
    checks = [(job.user_checks, _AUTHOR), (settings.platform_checks, variables.source(f"{PREFIX}HEALTH_CHECKS"))]
    rows += [Setting("health_checks", ", ".join(names), source) for names, source in checks if names and source]
    shown = {*(f"TIMEOUT_{name.upper()}" for name in TIMEOUT_NAMES), *(row.name.upper() for row in rows)}
    shown.add(platform.FORCE_REPORT_ONLY.removeprefix(PREFIX))
    shown.add("NUMA_BINDING")
    for variable, value in sorted(variables.values.items()):
        name, source = variable.removeprefix(PREFIX), variables.source(variable)
        if source and name not in shown and not problems({variable: value}):
            rows.append(Setting(name.lower(), value, source))
    return rows


def _timeout(name: str, timeouts: ResolvedTimeouts, job: JobRequest, variables: Variables) -> Setting:
    variable = f"{PREFIX}TIMEOUT_{name.upper()}"
    if name in job.timeouts.explicit():
        asked, source = job.timeouts.explicit()[name], _AUTHOR
    elif from_variable := variables.source(variable):
        asked, source = to_seconds(name, variables.values[variable]), from_variable
    else:
        asked, source = getattr(ResolvedTimeouts(), name), _DEFAULT
    if asked != getattr(timeouts, name) and (other := {"hang": "collective", "collective": "hang"}.get(name)):
        source = f"follows {other}, in place of {format_duration(asked)} ({source})"
    return Setting(f"timeouts.{name}", format_duration(getattr(timeouts, name)), source)

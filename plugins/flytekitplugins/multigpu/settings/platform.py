"""The settings in force: the author's choices over the platform's `FLYTE_MULTIGPU_*` variables over the defaults."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar, get_args

from .job import JobRequest, NumaBinding, StartMethod
from .timeouts import TIMEOUT_NAMES, ResolvedTimeouts, Timeouts, to_seconds
from .values import parse_count, parse_names, parse_switch, variable

T = TypeVar("T")

PREFIX = "FLYTE_MULTIGPU_"
DEFAULT_MAX_RESTARTS = 3
DEFAULT_SYSTEM_RETRIES = 3
DEFAULT_CHECK_TIMEOUT = 120.0
FORCE_REPORT_ONLY = f"{PREFIX}FORCE_REPORT_ONLY"
RESUME_FROM = f"{PREFIX}RESUME_FROM"
SYSTEM_RETRIES = f"{PREFIX}SYSTEM_RETRIES"
VARIABLES = (
    FORCE_REPORT_ONLY,
    RESUME_FROM,
    SYSTEM_RETRIES,
    *(f"{PREFIX}TIMEOUT_{name.upper()}" for name in TIMEOUT_NAMES),
    *(PREFIX + name for name in ("MAX_RESTARTS", "REPORT_ONLY", "START_METHOD", "LOG_DIR", "SCRATCH_DIR")),
    f"{PREFIX}EVENTS",
    f"{PREFIX}NUMA_BINDING",
    f"{PREFIX}AUTO_RESUME",
    *(PREFIX + name for name in ("GUARD", "SKIP_CHECKS", "HEALTH_CHECKS", "CHECK_TIMEOUT")),
)


class SettingError(ValueError):
    """A variable holds a value that cannot be used. The message names the variable."""


@dataclass(frozen=True)
class Settings:
    job: JobRequest
    timeouts: ResolvedTimeouts = field(default_factory=ResolvedTimeouts)
    max_restarts: int = DEFAULT_MAX_RESTARTS
    max_restarts_is_total: bool = False
    """Where someone chose the number. Otherwise it counts restarts in a row without progress."""
    system_retries: int = DEFAULT_SYSTEM_RETRIES
    """In a row without progress, where they stay within the attempt."""
    report_only: bool = False
    start_method: StartMethod = "forkserver"
    skip_checks: tuple[str, ...] = ()
    platform_checks: tuple[str, ...] = ()
    log_dir: str | None = None
    check_timeout: float = DEFAULT_CHECK_TIMEOUT
    numa_binding: NumaBinding = "off"
    auto_resume: bool = False

    @property
    def beat_interval(self) -> float:
        """How often pods report: several times within the shortest limit, so that one late beat means nothing."""
        shortest = min(self.timeouts.node_lost, self.timeouts.hang, self.timeouts.idle)
        return max(0.05, min(1.0, shortest / 8, self.job.monitor_interval or 1.0))

    @property
    def last_call(self) -> float:
        """How long a job that has enough pods waits for one more before it starts."""
        return self.timeouts.node_lost if self.job.last_call is None else self.job.last_call


def resolve(job: JobRequest, environ: Mapping[str, str]) -> Settings:
    """Raises SettingError for a bad variable, also one that this task overrides: the next task might not."""

    def choose(chosen: T | None, name: str, parse: Callable[[str], T], default: T) -> T:
        platform = _read(environ, name, parse)
        return next(value for value in (chosen, platform, default) if value is not None)

    report_only = choose(job.report_only, "REPORT_ONLY", parse_switch, False)
    _read(environ, "GUARD", parse_switch)
    max_restarts = choose(job.max_restarts, "MAX_RESTARTS", parse_count, DEFAULT_MAX_RESTARTS)
    numa_binding: NumaBinding = choose(job.numa_binding, "NUMA_BINDING", parse_numa_binding, "off")
    if job.launcher == "single":  # The variable is meant for training, and a plain function may not be safe to repeat.
        max_restarts = job.max_restarts or 0
        numa_binding = "off"  # Nor has it one GPU that is its own.
    return Settings(
        job=job,
        timeouts=ResolvedTimeouts().overridden_by(_platform_timeouts(environ)).overridden_by(job.timeouts),
        max_restarts=max_restarts,
        max_restarts_is_total=job.max_restarts is not None or _read(environ, "MAX_RESTARTS", parse_count) is not None,
        system_retries=choose(None, "SYSTEM_RETRIES", parse_count, DEFAULT_SYSTEM_RETRIES),
        report_only=forces_report_only(environ) or report_only,
        start_method=choose(job.start_method, "START_METHOD", _parse_start_method, "forkserver"),
        skip_checks=choose(job.skip_checks, "SKIP_CHECKS", parse_names, ()),
        platform_checks=choose(None, "HEALTH_CHECKS", parse_names, ()),
        numa_binding=numa_binding,
        auto_resume=choose(job.auto_resume, "AUTO_RESUME", parse_switch, False),
        log_dir=_read(environ, "LOG_DIR", str),
        check_timeout=choose(None, "CHECK_TIMEOUT", partial(to_seconds, "check_timeout"), DEFAULT_CHECK_TIMEOUT),
    )


def forces_report_only(environ: Mapping[str, str]) -> bool:
    """The one variable that wins over a task's author. It can only ever switch killing off. Raises SettingError."""
    return bool(_read(environ, FORCE_REPORT_ONLY.removeprefix(PREFIX), parse_switch))


def unknown_variables(environ: Mapping[str, str], also_known: Iterable[str] = ()) -> list[str]:
    """A warning for each `FLYTE_MULTIGPU_*` variable that nothing reads."""
    known = [name.removeprefix(PREFIX) for name in (*VARIABLES, *also_known)]
    warnings = []
    for given in sorted(environ):
        name = given.removeprefix(PREFIX)
        if name != given and name not in known:
            reordered = [other for other in known if sorted(other.split("_")) == sorted(name.upper().split("_"))]
            nearest = (reordered or difflib.get_close_matches(name.upper(), known, n=1, cutoff=0))[0]
            warnings.append(f"{given} is not a setting and has no effect. Did you mean {PREFIX}{nearest}?")
    return warnings


def _read(environ: Mapping[str, str], name: str, parse: Callable[[str], T]) -> T | None:
    text = variable(environ, PREFIX + name)
    try:
        return parse(text) if text else None
    except ValueError as error:
        raise SettingError(f"{PREFIX}{name}: {error}") from None


def _platform_timeouts(environ: Mapping[str, str]) -> Timeouts:
    given = {name: _read(environ, f"TIMEOUT_{name.upper()}", partial(to_seconds, name)) for name in TIMEOUT_NAMES}
    try:
        return Timeouts(**given)
    except ValueError as error:
        raise SettingError(f"{PREFIX}TIMEOUT_HANG and {PREFIX}TIMEOUT_COLLECTIVE: {error}") from None


def parse_numa_binding(text: str) -> NumaBinding:
    modes: dict[str, NumaBinding] = {mode: mode for mode in get_args(NumaBinding)}
    try:
        return modes.get(text.strip().lower().replace("_", "-")) or ("node" if parse_switch(text) else "off")
    except ValueError:
        raise ValueError(f"{text!r} is not a NUMA binding. Write one of {', '.join(modes)}") from None


def _parse_start_method(text: str) -> StartMethod:
    methods: dict[str, StartMethod] = {"forkserver": "forkserver", "spawn": "spawn"}
    if text.lower() not in methods:
        raise ValueError(f"{text!r} is not a start method. Write forkserver or spawn")
    return methods[text.lower()]

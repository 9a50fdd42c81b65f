"""The fields that every task config has, and the checks that refuse a bad one where it is written."""

from __future__ import annotations

import dataclasses
import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from ..settings.job import MAX_COUNT, MAX_PODS, MAX_RANKS_PER_POD, JobRequest, NumaBinding, StartMethod
from ..settings.platform import DEFAULT_MAX_RESTARTS, parse_numa_binding
from ..settings.timeouts import Timeouts, to_seconds
from ..settings.values import parse_names
from . import sdks

Scheduler = Literal["kubeflow", "jobset"]

_CHECK_PATTERN = re.compile(r"[\w.:*?\[\]!-]+")


class Default(int):
    """A default that the platform may replace, unlike the same number written by the task's author."""


@dataclass(kw_only=True)
class Supervision:
    timeouts: Timeouts = field(default_factory=Timeouts)
    health_checks: Sequence[Callable[[], object]] = ()
    """Functions without arguments that raise to fail. They run beside the built-in checks."""
    skip_checks: Sequence[str] | None = None
    """Names of checks to leave out."""
    max_restarts: int = Default(DEFAULT_MAX_RESTARTS)
    """Restarts in place within one of Flyte's attempts."""
    report_only: bool | None = None
    """Diagnose, but never kill."""
    numa_binding: str | bool | None = None
    """Keeps each rank on CPUs near its GPU, as `torchrun --numa-binding` does. True means "node"."""
    auto_resume: bool | None = None
    """Saves and resumes Transformers' Trainer and Lightning, and stores the commits of elastic Horovod."""

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        sdks.offer_to_flyte2(cls)

    def __post_init__(self) -> None:
        self.request()

    def variables(self) -> dict[str, str]:
        """What its fields add to the pods' environment. Raises ValueError."""
        return {}

    def refuse_on_flyte1(self) -> None:
        """Raises ValueError for what only Flyte 2 can honour."""

    def refuse_on_flyte2(self) -> None:
        """Raises ValueError for what only Flyte 1 can honour."""

    def request(self) -> JobRequest:
        """Raises ValueError for a field that cannot be honoured."""
        raise NotImplementedError

    def _request(self, launcher: str, **choices: Any) -> JobRequest:
        if not isinstance(self.timeouts, Timeouts | None):
            raise ValueError(f"timeouts must be a Timeouts, such as Timeouts(hang=60), not {self.timeouts!r}")
        for name in ("report_only", "auto_resume"):
            if not isinstance(getattr(self, name), bool | None):
                raise ValueError(f"{name} must be True or False, not {getattr(self, name)!r}")
        restarts = whole_number("max_restarts", self.max_restarts, least=0)
        return JobRequest(
            launcher,
            max_restarts=None if isinstance(self.max_restarts, Default) else restarts,
            report_only=self.report_only,
            auto_resume=self.auto_resume,
            timeouts=self.timeouts or Timeouts(),
            user_checks=_check_names(self.health_checks),
            skip_checks=_skipped(self.skip_checks),
            numa_binding=_numa_binding(self.numa_binding, launcher),
            **choices,
        )


def whole_number(name: str, value: object, *, least: int = 1, most: int = MAX_COUNT) -> int:
    if isinstance(value, str) and value.strip().isdecimal():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise ValueError(f"{name} must be a whole number, {least} or more, not {value!r}")
    if value > most:
        raise ValueError(f"{name} must be at least {least} and at most {most:,}, not {value}")
    return int(value)


def pod_counts(nnodes: object, spares: object) -> dict[str, Any]:
    """The fields of a JobRequest that say how many pods there are."""
    if isinstance(nnodes, str):
        found = re.fullmatch(r"\s*(\d+)\s*(?::\s*(\d+)\s*)?", nnodes)
        if not found:
            raise ValueError(f'nnodes must be a number, or a range such as "2:4", not {nnodes!r}')
        bounds: tuple[object, object] = (found[1], found[2] or found[1])
    else:
        bounds = (nnodes, nnodes)
    least, most = (whole_number("nnodes", bound, most=MAX_PODS) for bound in bounds)
    if least > most:
        raise ValueError(f'nnodes is "min:max", but {nnodes!r} has the larger number first')
    extra = whole_number("spares", spares, least=0)
    if most + extra > MAX_PODS:
        raise ValueError(f"nnodes and spares together can be at most {MAX_PODS:,} pods, not {most:,} and {extra:,}")
    return {
        "layout": "single" if most + extra == 1 else "pytorch",
        "min_pods": least,
        "max_pods": most,
        "spares": extra,
    }


def ranks_per_pod(name: str, value: object) -> int | Literal["auto"]:
    if value in ("auto", "gpu"):
        return "auto"
    if isinstance(value, str) and not value.strip().isdecimal():
        raise ValueError(f'{name} must be a number, or "auto" for one rank on each GPU, not {value!r}')
    return whole_number(name, value, most=MAX_RANKS_PER_POD)


def check_scheduler(value: object) -> None:
    if value not in get_args(Scheduler):
        raise ValueError(f'scheduler must be "kubeflow" or "jobset", not {value!r}')


def refuse_jobset(scheduler: Scheduler) -> None:
    if scheduler == "jobset":
        raise ValueError('scheduler="jobset" needs Flyte 2: Flyte 1\'s backend makes no JobSet. Remove it')


class DefaultText(str):
    """As `Default`, for text."""


DEFAULT_START_METHOD = DefaultText("forkserver")


def start_method(value: object) -> StartMethod | None:
    if isinstance(value, DefaultText):
        return None
    if value not in ("forkserver", "fork", "spawn"):
        raise ValueError(f'start_method must be "forkserver", "fork" or "spawn", not {value!r}')
    return "spawn" if value == "spawn" else "fork" if value == "fork" else "forkserver"


def with_limit(request: JobRequest, name: str, value: Any, source: str) -> JobRequest:
    """Honours an inherited field, `source`, as one of the `Timeouts`."""
    seconds = to_seconds(source, value)
    if request.timeouts.explicit().get(name, seconds) != seconds:
        raise ValueError(f"{source} and Timeouts({name}=...) set the same limit, and disagree. Keep one of them")
    return dataclasses.replace(request, timeouts=dataclasses.replace(request.timeouts, **{name: seconds}))


def _check_names(checks: object) -> tuple[str, ...]:
    if not isinstance(checks, list | tuple) or not all(map(callable, checks)):
        raise ValueError(f"health_checks must be a list of functions, not {checks!r}")
    names: list[str] = []
    for check in checks:
        name = getattr(getattr(check, "func", check), "__name__", type(check).__name__).strip("<>")
        name = re.sub(r"[$(){}\0]", "_", name)
        try:
            inspect.signature(check).bind()
        except TypeError:
            raise ValueError(f"The health check {name} needs arguments. Bind them with functools.partial") from None
        except ValueError:
            pass  # Some built-in functions have no signature to look at.
        names.append(f"{name}-{len(names) + 1}" if name in names else name)
    return tuple(names)


def _numa_binding(value: object, launcher: str) -> NumaBinding | None:
    if value is None:
        return None
    mode = getattr(value, "affinity_mode", value)  # torch's own NumaOptions, and its AffinityMode.
    binding = parse_numa_binding(str(getattr(mode, "value", mode)))
    if launcher == "single" and binding != "off":
        raise ValueError("numa_binding is for ranks with a GPU each. Use ElasticTorch or SafeHorovod, or remove it")
    return binding


def _skipped(names: object) -> tuple[str, ...] | None:
    if names is None:
        return None
    if not isinstance(names, list | tuple | set) or not all(isinstance(name, str) for name in names):
        raise ValueError(f"skip_checks must be a list of names, not {names!r}")
    for name in names:
        # They go into the container's arguments, where Flyte fills in `{{ }}` and Kubernetes `$( )`.
        if not all(map(_CHECK_PATTERN.fullmatch, parse_names(name))):
            raise ValueError(
                f"skip_checks holds {name!r}, which is no check's name. A name has letters, digits and any of "
                "_ - . : and a pattern also * ? [ ] !"
            )
    return tuple(sorted(names))

"""Timeouts: those that an author writes, and those in force."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass, fields
from datetime import timedelta
from numbers import Real
from typing import Any

from .values import format_duration, parse_duration

Duration = float | timedelta | str

# Without these, some wait would have no end.
_CANNOT_BE_OFF = {"startup", "node_lost", "shutdown", "check_timeout"}
_DAY = 86400
# A wait in a collective cannot outlast the timeout that process groups are given.
_LONGEST_WAIT = 20 * _DAY
_WAITS = {"hang", "collective", "idle", "timeout"}
_LONGEST = 3650 * _DAY
# Eight of the quickest heartbeats.
_SHORTEST = {"node_lost": 0.4}


def range_of(name: str) -> tuple[float, float]:
    """In seconds, for a limit that is not off."""
    return _SHORTEST.get(name, 0.0), _LONGEST_WAIT if name in _WAITS else _LONGEST


def to_seconds(name: str, value: Duration) -> float:
    """Raises ValueError unless `value` is a positive duration within `range_of(name)`."""
    seconds: Any = value
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif isinstance(value, str):
        seconds = parse_duration(value)
    elif not isinstance(value, Real) or isinstance(value, bool):
        raise ValueError(f"{name} must be seconds or a timedelta, not {value!r}")
    remedy = "" if name in _CANNOT_BE_OFF else ". For no limit, write 'off'"
    least, most = range_of(name)
    if not seconds > 0:
        raise ValueError(f"{name} must be more than zero, not {value!r}{remedy}")
    if seconds == math.inf and name in _CANNOT_BE_OFF:
        raise ValueError(f"{name} cannot be off, or the job could wait for ever. Give it a long limit instead")
    if seconds < least:
        raise ValueError(f"{name} must be at least {least:g} s, which is several heartbeats, not {value!r}")
    if most < seconds < math.inf:
        raise ValueError(f"{name} must be at most {most // _DAY:,.0f} days, not {value!s:.40}{remedy}")
    return float(seconds)


@dataclass(frozen=True)
class Timeouts:
    """Limits in seconds, as a `timedelta`, or as text such as "5m" and "off". None takes the platform's default.

    Raises ValueError for a value that is out of range, and for a `hang` that is longer than `collective`.
    """

    startup: Duration | None = None
    """The wait for pods, and for every rank to join the group."""
    hang: Duration | None = None
    """Ranks wait in a collective for ranks that do no work, or all are in it and it does not end."""
    collective: Duration | None = None
    """Ranks wait for one that visibly works."""
    idle: Duration | None = None
    """Nobody waits and nobody works."""
    node_lost: Duration | None = None
    """A pod's silence."""
    shutdown: Duration | None = None
    """From SIGTERM to SIGKILL, and teardown once the outputs are stored."""
    total: Duration | None = None
    """The attempt's run time inside the pod."""

    def __post_init__(self) -> None:
        for name in TIMEOUT_NAMES:
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, to_seconds(name, value))
        given = self.explicit()
        if given.get("collective", math.inf) < given.get("hang", 0) < math.inf:
            raise ValueError(
                f"hang ({format_duration(given['hang'])}) is longer than collective "
                f"({format_duration(given['collective'])}), so an idle rank would get more time than a working one. "
                "Lower hang or raise collective"
            )

    def explicit(self) -> dict[str, float]:
        return {name: value for name, value in asdict(self).items() if value is not None}


TIMEOUT_NAMES = tuple(field.name for field in fields(Timeouts))


@dataclass(frozen=True)
class ResolvedTimeouts:
    """Those in force, in seconds. Infinity means none."""

    startup: float = 1800.0
    hang: float = 300.0
    collective: float = 1800.0
    idle: float = 1800.0
    node_lost: float = 30.0
    shutdown: float = 25.0
    total: float = math.inf

    def overridden_by(self, timeouts: Timeouts) -> ResolvedTimeouts:
        """Where the result would be out of order, the value that `timeouts` left unset gives way."""
        given = timeouts.explicit()
        merged = {**asdict(self), **given}
        if merged["collective"] < merged["hang"] < math.inf:
            merged["hang"] = merged["collective"] = given["hang"] if "hang" in given else given["collective"]
        return ResolvedTimeouts(**merged)

    def __str__(self) -> str:
        return ", ".join(f"{name} {format_duration(seconds)}" for name, seconds in asdict(self).items())

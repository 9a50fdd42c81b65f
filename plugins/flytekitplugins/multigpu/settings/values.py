"""Values as people type them."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping

_SECONDS_PER_UNIT = {
    **dict.fromkeys(["ms"], 0.001),
    **dict.fromkeys(["", "s", "sec", "secs", "second", "seconds"], 1.0),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], 60.0),
    **dict.fromkeys(["h", "hr", "hrs", "hour", "hours"], 3600.0),
    **dict.fromkeys(["d", "day", "days"], 86400.0),
}
_AMOUNT = r"(\d+(?:\.\d*)?(?:e[+-]?\d+)?|\.\d+)\s*([a-z]*)\s*"
_NO_LIMIT = {"off", "none", "never", "inf"}
_TRUE = {"1", "true", "yes", "y", "on"}
_FALSE = {"0", "false", "no", "n", "off"}


def unquoted(text: str) -> str:
    """Without the spaces and the pairs of quotes that an env file or a YAML template leaves around a value."""
    text = text.strip()
    while len(text) > 1 and text[0] in "\"'" and text.find(text[0], 1) == len(text) - 1:
        text = text[1:-1].strip()
    return text


def variable(environ: Mapping[str, str], name: str) -> str:
    """The one way to read a `FLYTE_MULTIGPU_*` variable. Empty if it is unset or blank."""
    return unquoted(environ.get(name, ""))


def _bare(text: str) -> str:
    return unquoted(text).lower()


def parse_duration(text: str) -> float:
    """Seconds in `90`, `90s`, `5m`, `1.5h` or `1h30m`; infinity for `off`. Raises ValueError otherwise."""
    bare = _bare(text)
    if bare in _NO_LIMIT:
        return math.inf
    parts = re.findall(_AMOUNT, bare)
    units = [unit for _, unit in parts]
    if not parts or re.sub(_AMOUNT, "", bare) or set(units) - set(_SECONDS_PER_UNIT) or (units[1:] and "" in units):
        raise ValueError(f"{text!r} is not a duration. Write it like 90, 90s, 5m, 1.5h or off")
    return sum(float(amount) * _SECONDS_PER_UNIT[unit] for amount, unit in parts)


def parse_switch(text: str) -> bool:
    if _bare(text) not in _TRUE | _FALSE:
        raise ValueError(f"{text!r} is neither true nor false. Write true, false, yes, no, 1 or 0")
    return _bare(text) in _TRUE


def parse_count(text: str) -> int:
    if not _bare(text).isdecimal():
        raise ValueError(f"{text!r} is not a count. Write a whole number, 0 or more")
    return int(_bare(text))


def parse_names(text: str) -> tuple[str, ...]:
    return tuple(name for name in re.split(r"[\s,\"']+", text) if name)


def format_duration(seconds: float) -> str:
    if math.isinf(seconds):
        return "off"
    return f"{seconds:.0f} s" if seconds >= 10 else f"{round(seconds, 1):g} s"

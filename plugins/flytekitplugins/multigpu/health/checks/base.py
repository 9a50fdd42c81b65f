"""What a check is given, and how it words what it finds."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Literal

from ..core.messages import STATUSES, Finding

Occasion = Literal["start", "run", "round-end", "again"]

MIB, GIB = 2**20, 2**30
REPLACE_NODE = "have the node drained and repaired."


@dataclass(frozen=True)
class Context:
    occasion: Occasion = "start"
    ranks: int = 0
    """How many ranks the pod is to host, or 0 if that is open."""
    pods: int = 1
    """How many pods host ranks, at most."""
    launcher: str = "single"
    tolerant: bool = False
    """The task may well not use the GPUs that it can see, as in a local run or under `Guarded`."""
    settle_timeout: float = 10.0
    """How long a check may wait for a state to pass."""
    blob_prefix: str = ""
    first_seen: dict[str, dict[str, float]] = field(default_factory=dict)
    """What each check observed at the start."""


def passed(reason: str, observed: dict[str, float] | None = None) -> Finding:
    return Finding("pass", reason, observed=observed or {})


def skipped(reason: str) -> Finding:
    return Finding("skipped", reason)


def warned(reason: str, remedy: str = "") -> Finding:
    return Finding("warn", reason, remedy)


def failed(reason: str, remedy: str = "", *, only_warn: bool = False) -> Finding:
    return Finding("warn" if only_warn else "fail", reason, remedy)


def worst(findings: Iterable[Finding]) -> Finding:
    """One finding for several devices, with the reasons of the worst and the observations of all."""
    every = list(findings)
    first = max(every, key=lambda finding: STATUSES.index(finding.status))
    reasons = dict.fromkeys(finding.reason for finding in every if finding.status == first.status)
    observed = {key: value for finding in every for key, value in finding.observed.items()}
    return replace(first, reason="; ".join(reasons), observed=observed)


def size(count: float) -> str:
    return f"{count / GIB:.1f} GiB" if count >= GIB else f"{count / MIB:.0f} MiB"

"""Tells a process whether an agent is above it, and of which kind. Every descendant of an agent inherits this."""

from __future__ import annotations

import os

# Holds the launcher's name, or GUARD.
VARIABLE = "_FLYTE_MULTIGPU_SUPERVISOR"
GUARD = "guard"


def is_present() -> bool:
    return VARIABLE in os.environ


def is_guard() -> bool:
    """Whether `FLYTE_MULTIGPU_GUARD` put it there, so that the task's author does not expect it."""
    return os.environ.get(VARIABLE) == GUARD


def runs_several_ranks() -> bool:
    return os.environ.get(VARIABLE, GUARD) not in (GUARD, "single")

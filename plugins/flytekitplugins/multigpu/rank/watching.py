"""Lets the agent see a rank's progress."""

from __future__ import annotations

from collections.abc import Callable

from ..child import Channel
from .messages import RankAssignment


def install(assignment: RankAssignment, channel: Channel) -> Callable[[], None]:
    """Returns what to call when the task's function has ended."""
    return lambda: None

"""Gives the task's code what it would find around it without this package."""

from __future__ import annotations

from ..child import Channel
from . import local_exception
from .messages import RankAssignment


def install(assignment: RankAssignment, channel: Channel) -> None:
    """Called before flytekit's entry point."""
    local_exception.forget_earlier(assignment)

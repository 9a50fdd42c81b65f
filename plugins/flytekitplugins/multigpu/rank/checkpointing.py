"""Connects a rank to its pod's checkpoints."""

from __future__ import annotations

from ..child import Channel
from .messages import RankAssignment


def install(assignment: RankAssignment, channel: Channel) -> None:
    """Called before flytekit's entry point."""

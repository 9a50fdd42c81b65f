"""The process of one rank of a flytekit task."""

from __future__ import annotations

from ...features import rank as features
from ...rank import entry
from ...system.child import Channel
from .execution import FlytekitRun


def main(channel: Channel) -> None:
    entry.run(channel, FlytekitRun, features.install)

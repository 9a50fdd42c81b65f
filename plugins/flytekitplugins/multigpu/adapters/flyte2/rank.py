"""The process of one rank of a Flyte 2 task. The fork server imports this, and with it all that a rank needs."""

from __future__ import annotations

from ...features import rank as features
from ...protocol.rank_messages import RankAssignment
from ...rank import entry
from ...rank.task_run import RankHooks
from ...system.child import Channel
from ...trackers import hooks as trackers
from . import internals
from .execution import Flyte2Run
from .invocation import parse


def main(channel: Channel) -> None:
    entry.run(channel, Flyte2Run, _install)


def _install(assignment: RankAssignment, channel: Channel) -> RankHooks:
    trackers.install(parse(assignment.command).checkpoints, assignment.rank, channel)
    return features.install(assignment, channel)


internals.prepare_to_fork()

"""What runs in each rank beside the task."""

from __future__ import annotations

from ..checkpoints import auto_resume
from ..checkpoints.rank import agent_session, horovod
from ..hangs.rank import assembly as hangs
from ..launchers import torch_joining
from ..leftovers.rank import watching as leftovers
from ..protocol.rank_messages import RankAssignment
from ..rank.task_run import RankHooks
from ..scripts import own_launcher
from ..system.child import Channel
from ..warming.rank import watching as warming


def install(assignment: RankAssignment, channel: Channel) -> RankHooks:
    with warming.around_other_hooks(assignment, channel):
        return _install(assignment, channel)


def _install(assignment: RankAssignment, channel: Channel) -> RankHooks:
    agent_session.install(assignment, channel)
    horovod.install(assignment, channel)
    auto_resume.install(assignment)
    own_launcher.install(assignment, channel)
    if assignment.launcher == "torch":
        torch_joining.install()
    return RankHooks(function_ended=hangs.install(assignment, channel), failed=leftovers.install(assignment))

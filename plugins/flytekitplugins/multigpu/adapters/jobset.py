"""A JobSet of one indexed Job. It succeeds once every pod has exited with 0. If one fails, all start anew."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from ..agent.cluster import Cluster, pod_names
from ..agent.context import Pod
from ..agent.identity import Identity
from ..protocol.failure import Failed, name_some, setup_error
from ..protocol.messages import Verdict
from ..protocol.roster import Roster
from ..protocol.wire import Message
from ..system.logs import log


class JobSet(Cluster):
    is_one_pod = False
    any_pod_leads = True

    def __init__(self) -> None:
        self._name = ""
        self._absent: list[str] = []

    def identify(self, environ: Mapping[str, str]) -> Identity:
        self._name, index = environ.get("JOBSET_NAME", ""), environ.get("JOB_COMPLETION_INDEX", "")
        if not (self._name and index.isdecimal()):
            raise Failed(
                setup_error(
                    f"This task needs several pods, but pod {pod_names(environ)[0]} is not part of a JobSet: "
                    "Flyte's `clustered-task` backend plugin seems to be missing.",
                    'use a Flyte 2 backend that has it, with the JobSet controller, or set scheduler="kubeflow".',
                )
            )
        return Identity(int(index), pod_names(environ)[0], environ.get("NODE_NAME", ""))

    def name_of(self, index: int, own: Identity) -> str:
        """Without its random suffix, which `kubectl describe` does not need."""
        return f"{self._name}-workers-0-{index}"

    async def prepare_exit(self, pod: Pod, roster: Roster, tell_all: Callable[[Message], None]) -> None:
        self._absent = [pod.name_of(index) for index in roster.indexes if index not in roster.members]

    def exit_status(self, own: Identity, stored: Verdict) -> int:
        """An absent pod may never exit, and one that comes late would wait for those that have."""
        if not self._absent:
            return 0
        if stored.is_provisional:
            log.warning(f"Having the JobSet start all pods anew, since it lacks {name_some(self._absent)}.")
            return self.leaving_status(own)
        log.warning(
            f"Flyte shows this task as running until {name_some(self._absent)} has exited or been removed. "
            "To end the wait for a lost node's pod, delete it with `kubectl delete pod --force --grace-period=0`."
        )
        return 0

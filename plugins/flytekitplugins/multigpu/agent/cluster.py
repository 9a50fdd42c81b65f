"""The Cluster seam: who this pod is, who leads, and how the pod must end."""

from __future__ import annotations

import signal
import socket
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from ..protocol.messages import Verdict
from ..protocol.roster import Roster
from ..protocol.wire import Message
from .identity import Identity

if TYPE_CHECKING:
    from ..coordinator.record import LeadRecord
    from .context import Pod

# Flyte's names for a PyTorchJob's pod come first: with `hostNetwork` the host name is the node's.
_NAME_VARIABLES = ("FLYTE_INTERNAL_WORKER_NAME", "_F_WN", "POD_NAME", "_F_PN", "HOSTNAME")


class Cluster:
    """As it stands, one ordinary pod. Other kinds override what differs, and are listed in `adapters/clusters.py`."""

    is_one_pod = True
    lead_index = 0
    """Of the pod that leads first."""
    any_pod_leads = False
    replaces_pods = False
    """Whether a pod can start again while the others stay."""
    can_resume = True
    """Whether new pods may come for the same attempt, after all were taken away."""

    def identify(self, environ: Mapping[str, str]) -> Identity:
        """Raises Failed if this pod is not part of such a job."""
        return Identity(0, pod_names(environ)[0], environ.get("NODE_NAME", ""))

    def name_of(self, index: int, own: Identity) -> str:
        """The name of another pod, which may not have been heard from."""
        return f"{own.name.rpartition('-worker-')[0]}-worker-{index}"

    def leaving_status(self, own: Identity) -> int:
        """The exit status that neither ends nor fails the job."""
        return 128 + signal.SIGTERM

    async def prepare_exit(self, pod: Pod, roster: Roster, tell_all: Callable[[Message], None]) -> None:
        """In the lead, once the verdict is stored. Returns when the other pods may be told it."""

    def from_lead(self, message: Message) -> None:
        """Sees every message from the lead to another pod."""

    async def end_job(self, pod: Pod, lead: LeadRecord | None, silent_since: float) -> None:
        """In a pod that will exit with a verdict that no lead told it, for a job that this exit does not end."""

    def exit_status(self, own: Identity, stored: Verdict) -> int:
        """Of a pod that has the verdict."""
        return 0

    def time_to_exit(self, pod: Pod) -> float:
        """For how many more seconds a pod that has the verdict must put off its clean exit."""
        return 0.0


def pod_names(environ: Mapping[str, str]) -> list[str]:
    return [*filter(None, map(environ.get, _NAME_VARIABLES)), socket.gethostname()]

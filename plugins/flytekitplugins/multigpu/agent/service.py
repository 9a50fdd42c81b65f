"""The hooks through which watching, health checks and checkpoints take part in a pod's life."""

from __future__ import annotations

from ..protocol.messages import Ready, Start
from ..protocol.wire import Message
from .context import Pod
from .ranks import Rank


class Service:
    """Every hook does nothing unless overridden. None of them may block the event loop."""

    def __init__(self, pod: Pod) -> None:
        self.pod = pod

    def pod_environment(self) -> dict[str, str]:
        """Variables to set before the fork server imports anything."""
        return {}

    async def pod_prepared(self, ready: Ready) -> None:
        """The code and the fork server are there. The pod reports ready once this returns."""

    def rank_environment(self, start: Start) -> dict[str, str]:
        return {}

    def round_started(self, start: Start, ranks: list[Rank]) -> None:
        """`ranks` are about to be started, and each has its `worker` from then on."""

    def from_rank(self, rank: Rank, message: Message) -> None:
        """Sees every message from every rank."""

    def from_coordinator(self, message: Message) -> None:
        """Sees every message from the coordinator."""

    def beat(self) -> None:
        """Called with each heartbeat."""

    async def round_ended(self, deadline: float) -> None:
        """The round's processes are gone. `deadline` is on the clock of `time.monotonic`."""

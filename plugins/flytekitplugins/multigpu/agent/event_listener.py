"""Who is told what happens in a pod, for the report."""

from __future__ import annotations

from collections.abc import Sequence

from ..health.core.messages import Finding
from ..protocol.actions import Action
from ..protocol.messages import Verdict
from ..protocol.roster import Roster
from ..protocol.wire import Message


class EventListener:
    """Every hook does nothing unless overridden. None of them may raise, or change what it is shown."""

    def stepped(self, step: str) -> None:
        """This pod has gone on to `step`."""

    def checked(self, findings: Sequence[Finding]) -> None:
        """Some of this pod's health checks have run."""

    def leads(self, roster: Roster, term: int, last_round: int) -> None:
        """This pod is the attempt's lead, the first if `term` is 0. Only then are `heard` and `decided` called."""

    async def hands_over(self) -> None:
        """This pod is about to give up the lead, with no verdict. Returns within a second or two."""

    def stopped_leading(self) -> None:
        """It has given up the lead, or has found that another pod took it."""

    def heard(self, index: int, message: Message) -> None:
        """Sees each pod's messages, from its `Hello` on, just before the coordinator does."""

    def decided(self, action: Action) -> None:
        """Sees each of the coordinator's actions."""

    def stored(self, verdict: Verdict) -> None:
        """The lead has stored the verdict. Ranks may still be stopping."""

    async def sign_off(self, verdict: Verdict) -> None:
        """The last moment before a pod's exit ends the job. Returns within a few seconds."""

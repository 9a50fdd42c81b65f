"""What the coordinator asks its executor to do."""

from __future__ import annotations

from dataclasses import dataclass

from .failure import Failure
from .messages import Verdict
from .wire import Message


@dataclass(frozen=True)
class Send:
    index: int
    message: Message


@dataclass(frozen=True)
class Disconnect:
    index: int


@dataclass(frozen=True)
class Log:
    text: str
    warning: bool = False
    reported: bool = False
    """Whether the report has an event of its own for it."""


@dataclass(frozen=True)
class Wake:
    """Asks for `Coordinator.woken` at this time."""

    at: float


@dataclass(frozen=True)
class Store:
    """Answered by `Coordinator.stored`."""

    verdict: Verdict


@dataclass(frozen=True)
class Renew:
    """`Coordinator.handover` has news that should not wait. Answered by `Coordinator.renewed`."""


@dataclass(frozen=True)
class Resign:
    """Store the handover, and leave the job to another lead."""


@dataclass(frozen=True)
class Finish:
    """The verdict is stored and the ranks are gone: tell every pod, and exit."""

    verdict: Verdict


@dataclass(frozen=True)
class ReportAction:
    """Something for the report that no message says. There is nothing to carry out."""


@dataclass(frozen=True)
class PodGone(ReportAction):
    index: int
    how: str
    silence: float = 0.0


@dataclass(frozen=True)
class Diagnosed(ReportAction):
    """Why the round is being stopped. Comes again once its ranks are gone, when more may be known."""

    failure: Failure


@dataclass(frozen=True)
class Stalled(ReportAction):
    """A hang is past its limit. Under `report_only` the round goes on."""

    failure: Failure
    culprits: tuple[int, ...]
    waiters: tuple[int, ...]
    lasted: float


Action = Send | Disconnect | Log | Wake | Store | Renew | Resign | Finish | ReportAction

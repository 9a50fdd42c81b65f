"""What the coordinator asks its executor to do."""

from __future__ import annotations

from dataclasses import dataclass

from ..wire import Message
from .messages import Verdict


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


@dataclass(frozen=True)
class Wake:
    """Asks for `Coordinator.woken` at this time."""

    at: float


@dataclass(frozen=True)
class Store:
    """Answered by `Coordinator.stored`."""

    verdict: Verdict


@dataclass(frozen=True)
class Finish:
    """The verdict is stored and the ranks are gone: tell every pod, and exit."""

    verdict: Verdict


Action = Send | Disconnect | Log | Wake | Store | Finish

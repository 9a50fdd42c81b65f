"""Word of an exception that has yet to leave its rank."""

from __future__ import annotations

from dataclasses import dataclass

from .failure import Failure
from .wire import Message


@dataclass(frozen=True)
class RankRaising(Message):
    """The rank cleans up, with an exception on its way out. By itself this ends nothing."""

    round: int
    rank: int
    failure: Failure | None
    """None takes the last one back."""

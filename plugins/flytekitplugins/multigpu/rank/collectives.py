"""How many collectives this rank has begun. A rank that has begun more than another is further on in the program."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

from ..wire import Message

# This byte, written to the reporter's named pipe, asks for CollectivesBegun.
COUNTS_WANTED = b"#"

counters: list[Callable[[], dict[str, int]]] = []
"""Each library's hooks add one. It gives the count in each group whose members all count alike."""


@dataclass(frozen=True)
class CollectivesBegun(Message):
    counts: dict[str, int]


def begun() -> dict[str, int]:
    counts: dict[str, int] = {}
    for counter in counters:
        with contextlib.suppress(Exception):  # A group may be destroyed meanwhile.
            counts.update(counter())
    return counts

"""What a rank tells its agent."""

from __future__ import annotations

from dataclasses import dataclass

from ...protocol.wire import Message


@dataclass(frozen=True)
class ImportedUnder(Message):
    """The early variables that were set when the task's code came to import torch."""

    variables: dict[str, str]

"""Exit statuses, exceptions and tables as text."""

from __future__ import annotations

import signal
from collections.abc import Sequence


def how_it_ended(status: int) -> str:
    """`status` is negative for a process that a signal killed."""
    if status >= 0:
        return f"exited with status {status}"
    names = {number.value: number.name for number in signal.Signals}
    return f"was killed by {names.get(-status, f'signal {-status}')}"


def describe_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".strip().removesuffix(":")


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """A line for each row, with its cells in columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]

"""Waiting with a deadline."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def wait_until(probe: Callable[[], T | None], timeout: float, complaint: Callable[[], str]) -> T:
    """Return the first true value of `probe`, or raise TimeoutError with the complaint."""
    deadline = time.monotonic() + timeout
    while not (value := probe()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"After {timeout:g} s, {complaint()}")
        time.sleep(0.02)
    return value

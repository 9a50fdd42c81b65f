"""Waiting with a deadline."""

import os
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

# For a slow machine. It multiplies how long anything is waited for, and no limit that a job is given.
TIME_SCALE = float(os.environ.get("TEST_TIME_SCALE") or 1)


def wait_until(probe: Callable[[], T | None], timeout: float, complaint: Callable[[], str]) -> T:
    """Return the first true value of `probe`, or raise TimeoutError with the complaint."""
    timeout *= TIME_SCALE
    deadline = time.monotonic() + timeout
    while not (value := probe()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"After {timeout:g} s, {complaint()}")
        time.sleep(0.02)
    return value

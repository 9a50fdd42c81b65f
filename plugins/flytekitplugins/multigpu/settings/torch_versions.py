"""The oldest torch that can run a job. pyproject.toml names the same."""

from __future__ import annotations

import re

# Before it, torch's store refuses a socket that is already listening, and Gloo's progress cannot be read.
OLDEST = "2.8"


def is_too_old(version: str) -> bool:
    return _release(version) < _release(OLDEST)


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]

"""Keeps torch.compile away from this package's hooks in torch."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from typing import Any


def never_compile(hook: Callable[..., Any]) -> None:
    """Within a compiled function, torch would try to compile the hook and all that it calls.

    Does nothing before torch is imported.
    """
    with contextlib.suppress(AttributeError, KeyError):  # These names are private, and a job must not fail over them.
        frames = sys.modules["torch"]._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(hook.__code__, frames._FrameExecStrategy(skip, skip))

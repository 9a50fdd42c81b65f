"""Where the rank's threads are, seen from another one."""

from __future__ import annotations

import gc
import sys
import threading
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, TypeVar

T = TypeVar("T")


def frames_by_thread() -> dict[int, FrameType]:
    return _without_collecting(sys._current_frames)


def exceptions_by_thread() -> dict[int, BaseException | None]:
    """The one that each is handling. Before 3.12, Python gives it within a tuple."""
    handled: dict[int, Any] = _without_collecting(sys._current_exceptions)
    return {ident: each[1] if isinstance(each, tuple) else each for ident, each in handled.items()}


def _without_collecting(look: Callable[[], T]) -> T:
    # Python 3.11 before 3.11.9 can deadlock if it collects garbage within these calls.
    if not ((3, 11) <= sys.version_info < (3, 11, 9) and gc.isenabled()):
        return look()
    gc.disable()
    try:
        return look()
    finally:
        gc.enable()


def is_in_backward(frame: FrameType) -> bool:
    return (frame.f_globals.get("__name__"), frame.f_code.co_name) == ("torch.autograd.graph", "_engine_run_backward")


def uses_cuda() -> bool:
    is_initialized = getattr(sys.modules.get("torch.cuda"), "is_initialized", None)
    return bool(is_initialized and is_initialized())


def place_of_main_work() -> list[tuple[CodeType, int]]:
    """The main thread's. On a GPU, native threads run the backward pass for it, and may compile it first."""
    frames = frames_by_thread()
    if (main := frames.get(threading.main_thread().ident or 0)) is None:
        return []
    working = [main]
    if is_in_backward(main):
        own = {thread.ident for thread in threading.enumerate() if not thread.name.startswith("Dummy-")}
        working += [frame for ident, frame in frames.items() if ident not in own]
    return [(frame.f_code, frame.f_lasti) for frame in working]

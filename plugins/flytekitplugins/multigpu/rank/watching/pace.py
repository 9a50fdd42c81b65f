"""Whether the rank waits for its peers at this instant. It is read from the stack, so it adds nothing to a step."""

from __future__ import annotations

import gc
import os
import random
import sys
import threading
from types import FrameType

_OUR_WAITS = {(f"{__package__}.torch_hooks", "wait"), (f"{__package__}.horovod_hooks", "watched_wait")}
# DistributedDataParallel waits in native code, at the end of the backward pass.
_BACKWARD = ("torch.autograd.graph", "_engine_run_backward")
_random = random.SystemRandom()


def jittered(interval: float) -> float:
    """Looks at a fixed interval could fall into step with the training loop."""
    return interval * _random.uniform(0.7, 1.1)


def is_waiting() -> bool | None:
    """None for torch.distributed on GPUs, where the waiting is done by the device and not by the caller."""
    try:
        on_horovod = "HOROVOD_RANK" in os.environ
        if not on_horovod and sys.modules["torch.cuda"].is_initialized():
            return None
        frame = _frames()[threading.main_thread().ident or 0]
        place = frame.f_globals["__name__"], frame.f_code.co_name
    except (KeyError, AttributeError):
        return None
    return place in _OUR_WAITS or (place == _BACKWARD and not on_horovod)


def _frames() -> dict[int, FrameType]:
    # Python 3.11 before 3.11.9 can deadlock if it collects garbage within this call.
    if not ((3, 11) <= sys.version_info < (3, 11, 9) and gc.isenabled()):
        return sys._current_frames()
    gc.disable()
    try:
        return sys._current_frames()
    finally:
        gc.enable()

"""Whether the rank waits for its peers at this instant. It is read from the stack, so it adds nothing to a step."""

from __future__ import annotations

import os
import random
import threading
from types import CodeType

from ...system.thread_frames import frames_by_thread, is_in_backward, uses_cuda

_waits: set[CodeType] = set()
_random = random.SystemRandom()


def jittered(interval: float) -> float:
    """Looks at a fixed interval could fall into step with the training loop."""
    return interval * _random.uniform(0.7, 1.1)


def count_as_waiting(code: CodeType) -> None:
    """A rank whose innermost frame runs `code` is waiting for its peers."""
    _waits.add(code)


def is_waiting() -> bool | None:
    """None for torch.distributed on GPUs, where the waiting is done by the device and not by the caller."""
    try:
        on_horovod = "HOROVOD_RANK" in os.environ
        if not on_horovod and uses_cuda():
            return None
        frame = frames_by_thread()[threading.main_thread().ident or 0]
    except KeyError:
        return None
    # DistributedDataParallel waits in native code, at the end of the backward pass.
    return frame.f_code in _waits or (is_in_backward(frame) and not on_horovod)

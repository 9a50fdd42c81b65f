"""Xid events: the errors that the driver reports as they happen."""

from __future__ import annotations

import contextlib
import time
from dataclasses import replace

import pynvml

from ..core.messages import Finding
from . import nvml
from .base import REPLACE_NODE, failed, warned
from .catalogue import XID

_APPLICATION = (13, 31, 43, 68)
# Mostly those for which NVIDIA's catalogue asks for a reset of the GPU, or more.
_FATAL = {
    46: "it stopped processing",
    48: "a double-bit memory error",
    62: "a micro-controller halted",
    64: "bad memory could not be retired",
    74: "an NVLink error",
    79: "it fell off the bus",
    95: "an uncontained memory error",
    110: "a security fault",
    119: "its firmware does not answer",
    120: "a firmware error",
    136: "a link could not be trained",
    140: "an unrecovered ECC error",
    143: "it could not be initialised",
    155: "an NVLink went down",
    156: "a part of it is being retired",
    158: "a fatal timeout",
}
# These neither convict the node nor clear it.
_UNDECIDED = {
    45: ("work was cancelled, as it is after a kill or another error", "go by the other Xids, if there are any."),
    94: ("a memory error that harmed one process only", "nothing, if a restart cures it."),
    109: ("a context switch timed out, through the program or the GPU", "if it comes again, have the GPU reset."),
    154: ("the driver has changed its recovery action", "see what the check gpu-recovery says."),
}


def judge(device: str, xid: int) -> Finding:
    if xid in _FATAL:
        finding = failed(f"{device} reported Xid {xid}: {_FATAL[xid]}", REPLACE_NODE)
    elif xid in _APPLICATION:
        finding = warned(f"{device} reported Xid {xid}, which comes from a program and is not the node's fault")
    elif xid in _UNDECIDED:
        meaning, remedy = _UNDECIDED[xid]
        finding = warned(f"{device} reported Xid {xid}: {meaning}", remedy)
    else:
        finding = warned(f"{device} reported Xid {xid}", "look it up in NVIDIA's catalogue of Xids.")
    return replace(finding, check=XID)


class Events:
    def __init__(self) -> None:
        """Raises NoGpus and NVMLError."""
        gpus = nvml.visible()
        self._set = pynvml.nvmlEventSetCreate()
        for gpu in {gpu.index: gpu for gpu in gpus if gpu.error is None}.values():
            with contextlib.suppress(pynvml.NVMLError):
                pynvml.nvmlDeviceRegisterEvents(gpu.board, pynvml.nvmlEventTypeXidCriticalError, self._set)

    def wait(self, seconds: float) -> Finding | None:
        try:
            event = pynvml.nvmlEventSetWait_v2(self._set, max(1, int(seconds * 1000)))
        except pynvml.NVMLError_Timeout:
            return None
        except pynvml.NVMLError:
            time.sleep(seconds)  # The checks that poll will say what is wrong.
            return None
        device = "a GPU"
        with contextlib.suppress(pynvml.NVMLError):
            uuid = pynvml.nvmlDeviceGetUUID(event.device)
            device = next((str(gpu) for gpu in nvml.visible() if gpu.board_uuid == uuid), device)
        return judge(device, event.eventData)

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

_APPLICATION = (13, 31, 43, 45, 68, 109)
_FATAL = {
    48: "a double-bit memory error",
    64: "bad memory could not be retired",
    74: "an NVLink error",
    79: "it fell off the bus",
    95: "an uncontained memory error",
    119: "its firmware does not answer",
    120: "a firmware error",
}


def judge(device: str, xid: int) -> Finding:
    if xid in _FATAL:
        finding = failed(f"{device} reported Xid {xid}: {_FATAL[xid]}", REPLACE_NODE)
    elif xid in _APPLICATION:
        finding = warned(f"{device} reported Xid {xid}, which comes from a program and is not the node's fault")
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

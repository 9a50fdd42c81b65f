"""The driver asks for no reset or reboot. Drivers before 570 cannot say."""

from __future__ import annotations

import pynvml

from ..core.messages import Finding
from . import nvml
from .base import REPLACE_NODE, Context, failed, passed

# By number, since older releases of nvidia-ml-py lack the names.
_ACTIONS = {
    1: "a reset",
    2: "a reboot of the node",
    3: "its peer-to-peer traffic to be drained",
    4: "to be drained and reset",
    5: "its IMEX domain to be recovered",
    6: "a bus reset",
    7: "a reboot of the system",
}
_CANNOT_WAIT = (1, 2, 6, 7)


def check(context: Context) -> Finding:
    def look(gpu: nvml.Gpu) -> Finding:
        field = pynvml.nvmlDeviceGetFieldValues(gpu.board, [pynvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION])[0]
        if field.nvmlReturn != pynvml.NVML_SUCCESS:
            raise pynvml.NVMLError(field.nvmlReturn)
        if (action := field.value.uiVal) == 0:
            return passed("no recovery action is pending")
        may_finish = context.occasion == "run" and action not in _CANNOT_WAIT
        needs = _ACTIONS.get(action, f"recovery action {action}")
        return failed(f"{gpu} needs {needs}", REPLACE_NODE, only_warn=may_finish)

    return nvml.each(look)

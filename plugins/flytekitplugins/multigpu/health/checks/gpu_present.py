"""Every GPU that the pod was given answers."""

from __future__ import annotations

import os

import pynvml

from ..core.messages import Finding
from . import nvml
from .base import REPLACE_NODE, Context, failed, passed, skipped, worst


def check(context: Context) -> Finding:
    known = set(context.first_seen.get("gpu-present", {}))
    # Kubernetes' device plugin names the GPUs that it assigned.
    assigned = {name for name in os.environ.get("NVIDIA_VISIBLE_DEVICES", "").split(",") if name.startswith("GPU-")}
    expected = known | (set() if "CUDA_VISIBLE_DEVICES" in os.environ else assigned)
    try:
        gpus = nvml.visible()
    except nvml.NoGpus as reason:
        if not expected or isinstance(reason, nvml.NoDriver):
            return skipped(str(reason))
        gpus = []
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_DRIVER_NOT_LOADED and not (known or assigned):
            return skipped("the NVIDIA driver is not loaded")
        reason_text = f"the NVIDIA driver does not work: NVML says '{error}'"
        return failed(reason_text, REPLACE_NODE, only_warn=context.occasion == "run" or not (known or assigned))
    findings = [_look(gpu, context) for gpu in gpus]
    present = [name for gpu in gpus for name in (gpu.uuid, gpu.board_uuid)]
    if missing := sorted(name for name in expected if not any(uuid.startswith(name) for uuid in present)):
        findings.append(failed(f"{', '.join(missing)} is gone", REPLACE_NODE))
    return worst(findings)


def _look(gpu: nvml.Gpu, context: Context) -> Finding:
    if gpu.error is not None:
        if gpu.error.value == pynvml.NVML_ERROR_UNKNOWN:  # As most drivers report a GPU that fell off the bus.
            return failed(f"{gpu} cannot be opened: NVML says '{gpu.error}'", REPLACE_NODE, only_warn=context.tolerant)
        return nvml.judge(gpu, gpu.error)
    try:
        pynvml.nvmlDeviceGetMemoryInfo(gpu.handle)
    except pynvml.NVMLError as error:
        if (finding := nvml.judge(gpu, error)).status == "fail":
            return finding
    return passed(gpu.model, {gpu.uuid: 1})

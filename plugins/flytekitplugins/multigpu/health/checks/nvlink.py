"""NVLinks that were up still are. Fewer than on a like GPU only earns a warning: bridged cards may differ rightly."""

from __future__ import annotations

import pynvml

from ..core.messages import Finding
from . import nvml
from .base import REPLACE_NODE, Context, failed, passed, skipped, warned, worst

_REMEDY = "unless only some cards have a bridge, have the links checked: `nvidia-smi nvlink --status` lists them."


def check(context: Context) -> Finding:
    alike: dict[str, list[tuple[str, int]]] = {}

    def look(gpu: nvml.Gpu) -> Finding:
        up = sum(_is_up(gpu, link) for link in range(pynvml.NVML_NVLINK_MAX_LINKS))
        before = context.first_seen.get("nvlink", {}).get(gpu.uuid, 0)
        if up < before:
            reason = f"{gpu} has {up} NVLinks up, and had {before:.0f} when the job began"
            return failed(reason, REPLACE_NODE, only_warn=context.occasion == "run")
        if not gpu.is_mig:  # MIG switches a GPU's links off.
            alike.setdefault(gpu.model, []).append((str(gpu), up))
        return passed(f"{up} links up", {gpu.uuid: up}) if up else skipped("no NVLink is in use")

    findings = [nvml.each(look)]
    for gpus in alike.values():
        most = max(up for _, up in gpus)
        fewer = [f"{gpu} has {up} NVLinks up, and another has {most}" for gpu, up in gpus if up < most]
        findings += [warned(reason, _REMEDY) for reason in fewer]
    return worst(findings)


def _is_up(gpu: nvml.Gpu, link: int) -> bool:
    try:
        return bool(pynvml.nvmlDeviceGetNvLinkState(gpu.board, link) != pynvml.NVML_FEATURE_DISABLED)
    except (pynvml.NVMLError_NotSupported, pynvml.NVMLError_InvalidArgument):
        return False

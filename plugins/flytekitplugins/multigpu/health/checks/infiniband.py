"""The RDMA ports that NCCL would use, and that were up, still are. Ports that never were are no fault."""

from __future__ import annotations

import os

from ...system import nccl_settings
from ..core.messages import Finding
from . import rdma
from .base import Context, failed, passed, skipped


def check(context: Context) -> Finding:
    settings = nccl_settings.read(os.environ)
    if setting := rdma.switched_off_by(settings):
        return skipped(f"{setting} is set")
    up = [str(port) for port in rdma.own_ports() if port.is_up and rdma.is_allowed(port, settings)]
    if down := [port for port in context.first_seen.get("infiniband", {}) if port not in up]:
        # Ranks that use the port fail by themselves, and ranks that do not should go on.
        reason = f"port {', '.join(down)} was up when the job began, and is down"
        return failed(reason, "have the cable and the switch port checked.", only_warn=context.occasion == "run")
    return passed(f"up: {', '.join(up)}", dict.fromkeys(up, 1)) if up else skipped("no port is up")

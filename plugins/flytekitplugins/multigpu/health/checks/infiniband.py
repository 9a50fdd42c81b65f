"""InfiniBand and RoCE ports that were up still are. Ports that never were are no fault."""

from __future__ import annotations

import contextlib
from pathlib import Path

from ..core.messages import Finding
from .base import Context, failed, passed, skipped

DEVICES = Path("/sys/class/infiniband")


def check(context: Context) -> Finding:
    up = []
    for state in sorted(DEVICES.glob("*/ports/*/state")):
        with contextlib.suppress(OSError):
            if "ACTIVE" in state.read_text():
                up.append(f"{state.parents[2].name}:{state.parent.name}")
    if down := [port for port in context.first_seen.get("infiniband", {}) if port not in up]:
        # Ranks that use the port fail by themselves, and ranks that do not should go on.
        reason = f"port {', '.join(down)} was up when the job began, and is down"
        return failed(reason, "have the cable and the switch port checked.", only_warn=context.occasion == "run")
    return passed(f"up: {', '.join(up)}", dict.fromkeys(up, 1)) if up else skipped("no port is up")

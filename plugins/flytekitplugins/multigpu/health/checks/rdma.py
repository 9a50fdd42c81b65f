"""The pod's own RDMA ports, and NCCL's choice among them."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ...system import nccl_settings

CLASSES = Path("/sys/class")
DEVICE_FILES = Path("/dev/infiniband")


@dataclass(frozen=True)
class Port:
    device: str
    number: str
    is_up: bool
    link_layer: str

    def __str__(self) -> str:
        return f"{self.device}:{self.number}"


def own_ports() -> list[Port]:
    """sysfs usually lists the whole node's devices. The pod's are those for which it has a device file."""
    ports = []
    for device_file in sorted(DEVICE_FILES.glob("uverbs*")):
        with contextlib.suppress(OSError):
            device = (CLASSES / "infiniband_verbs" / device_file.name / "ibdev").read_text().strip()
            for port in sorted((CLASSES / "infiniband" / device / "ports").iterdir()):
                state, link_layer = ((port / name).read_text().strip() for name in ("state", "link_layer"))
                ports.append(Port(device, port.name, "ACTIVE" in state, link_layer))
    return ports


def switched_off_by(settings: Mapping[str, str]) -> str:
    """The setting that sends NCCL to sockets whatever the pod has, if there is one."""
    network = settings.get("NCCL_NET", "")
    if network.lower() == "socket":
        return f"NCCL_NET={network}"
    if network.lower() in ("", "ib") and nccl_settings.is_on(settings, "NCCL_IB_DISABLE"):
        return f"NCCL_IB_DISABLE={settings['NCCL_IB_DISABLE']}"
    return ""


def is_allowed(port: Port, settings: Mapping[str, str]) -> bool:
    """NCCL_IB_HCA lists `device[:port]`. Names are prefixes, unless the list starts with `=`. A `^` first excludes."""
    text = settings.get("NCCL_IB_HCA", "")
    excludes, text = text.startswith("^"), text.removeprefix("^")
    is_exact, text = text.startswith("="), text.removeprefix("=")
    entries = [(name, number) for name, number, *_ in (f"{entry}:".split(":") for entry in text.split(",")) if name]
    is_listed = not entries or any(
        (port.device == name if is_exact else port.device.startswith(name)) and number.strip() in ("", port.number)
        for name, number in entries
    )
    return is_listed != excludes

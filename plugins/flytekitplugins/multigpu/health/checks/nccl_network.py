"""NCCL can use the pod's RDMA devices. If it cannot, it takes sockets without a word, which is slow and no fault."""

from __future__ import annotations

import contextlib
import ctypes
import os
from collections.abc import Iterable, Mapping

from ...system import nccl_settings
from ..core.messages import Finding
from . import rdma
from .base import Context, passed, skipped, warned

VERBS_LIBRARIES = ("libibverbs.so", "libibverbs.so.1")
_INSTALL = "install libibverbs1 and ibverbs-providers in the image."


def check(context: Context) -> Finding:
    ports = rdma.own_ports()
    if not ports:
        return skipped("the pod has no RDMA device")
    settings = nccl_settings.read(os.environ)

    def sockets(cause: str, remedy: str) -> Finding:
        devices = ", ".join(dict.fromkeys(port.device for port in ports))
        return warned(f"NCCL will use sockets between pods, and not RDMA on {devices}, because {cause}", remedy)

    if plugin := _plugin(settings):
        return skipped(f"NCCL's network plugin {plugin} decides")
    if setting := rdma.switched_off_by(settings):
        return sockets(
            f"{setting} is set", "remove it from the environment or nccl.conf, unless that is what you want."
        )
    if not (up := [port for port in ports if port.is_up]):
        return sockets("no port is up", "have the cables, the switch and the subnet manager checked.")
    if not (known := [port for port in up if port.link_layer in ("InfiniBand", "Ethernet")]):
        remedy = "install their network plugin for NCCL in the image. For AWS's EFA, that is aws-ofi-nccl."
        return sockets("they are neither InfiniBand nor RoCE", remedy)
    if not (allowed := [port for port in known if rdma.is_allowed(port, settings)]):
        remedy = f"name some of {', '.join(map(str, known))} in it, or unset it."
        return sockets(f"NCCL_IB_HCA={settings['NCCL_IB_HCA']} allows no port that is up", remedy)
    if (verbs := _load([settings.get("NCCL_IBVERBS_LIB", ""), *VERBS_LIBRARIES])) is None:
        return sockets("libibverbs.so.1 does not load", _INSTALL)
    driven = _devices_with_a_provider(verbs)
    if not (usable := [port for port in allowed if port.device in driven]):
        return sockets("libibverbs has no provider for them", _INSTALL)
    return passed(f"NCCL can use {', '.join(map(str, usable))}")


def _plugin(settings: Mapping[str, str]) -> str:
    """A plugin brings a network of its own, and NCCL tries it first."""
    if network := settings.get("NCCL_NET"):
        return "" if network.lower() in ("ib", "socket") else network
    for name in settings.get("NCCL_NET_PLUGIN", "libnccl-net.so").split(","):
        if name and _load([name, f"libnccl-net-{name}.so"]):
            return name
    return ""


def _load(names: Iterable[str]) -> ctypes.CDLL | None:
    for name in filter(None, names):
        with contextlib.suppress(OSError):
            return ctypes.CDLL(name)
    return None


def _devices_with_a_provider(verbs: ctypes.CDLL) -> set[str]:
    verbs.ibv_get_device_list.restype = ctypes.POINTER(ctypes.c_void_p)
    verbs.ibv_get_device_name.restype = ctypes.c_char_p
    count = ctypes.c_int()
    devices = verbs.ibv_get_device_list(ctypes.byref(count))
    return {verbs.ibv_get_device_name(ctypes.c_void_p(devices[index])).decode() for index in range(count.value)}

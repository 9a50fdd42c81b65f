"""Addresses and interfaces, found without DNS: names resolve late, or only on their own host, or not at all."""

from __future__ import annotations

import contextlib
import hmac
import ipaddress
import os
import socket
from pathlib import Path

import psutil


def _addresses_by_interface() -> list[tuple[str, str]]:
    return [
        (interface, entry.address.partition("%")[0])
        for family in (socket.AF_INET, socket.AF_INET6)
        for interface, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == family
    ]


def _default_route_interfaces() -> set[str]:
    with contextlib.suppress(OSError):
        routes = [line.split() for line in Path("/proc/net/route").read_text().splitlines()[1:]]
        return {route[0] for route in routes if route[1] == "00000000"}
    return set()


def own_addresses() -> list[str]:
    """Where other hosts might reach this one, the likeliest first."""
    preferred = _default_route_interfaces()
    ordered = sorted(_addresses_by_interface(), key=lambda pair: pair[0] not in preferred)
    parsed = [ipaddress.ip_address(address) for _, address in ordered]
    return [str(address) for address in parsed if not (address.is_loopback or address.is_link_local)]


def interface_of(address: str) -> str | None:
    return next((interface for interface, own in _addresses_by_interface() if own == address), None)


def identity() -> str:
    """Equal for processes that share a loopback interface."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{os.stat('/proc/self/ns/net').st_ino}"
    except OSError:
        return socket.gethostname()


def listen(*, loopback_only: bool) -> socket.socket:
    """On a port that the kernel picks, so that none is ever taken."""
    if loopback_only:
        return socket.create_server(("127.0.0.1", 0))
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", 0), family=socket.AF_INET6, dualstack_ipv6=True)
    return socket.create_server(("", 0))


def proof(token: str, role: str, incarnation: str) -> str:
    """Shows that the sender could read the attempt's token, without sending it to whoever answers at an address."""
    return hmac.new(token.encode(), f"{role}/{incarnation}".encode(errors="replace"), "sha256").hexdigest()


def proves(offered: str, token: str, role: str, incarnation: str) -> bool:
    return hmac.compare_digest(offered.encode(errors="replace"), proof(token, role, incarnation).encode())

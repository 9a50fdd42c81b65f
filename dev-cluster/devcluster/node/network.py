"""Pod networking, wholly inside namespaces that only this process's file descriptors keep alive.

Each pod has a veth pair to a router namespace, which has no way out. Neighbour entries are fixed, so nothing depends on
ARP, and packets are lost without a trace by sending them to a hardware address that nobody has.
"""

import contextlib
import ctypes
import ipaddress
import itertools
import os
import secrets
import shutil
import socket
import subprocess
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from devcluster.errors import Refused

T = TypeVar("T")

CLONE_NEWNET = 1 << 30
GATEWAY, NOWHERE, FIRST_POD = "10.244.0.1", "10.244.0.2", ipaddress.IPv4Address("10.244.1.1")
ROUTER_MAC, POD_MAC, NOBODYS_MAC = "02:00:00:00:00:01", "02:00:00:00:00:02", "02:00:00:00:00:03"
IP, TC = (shutil.which(name, path=f"{os.environ.get('PATH', '')}:/usr/sbin:/sbin") for name in ("ip", "tc"))

libc = ctypes.CDLL(None, use_errno=True)


def _in_own_thread(action: Callable[[], T]) -> T:
    # A network namespace belongs to a thread, so the caller's stays as it is.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(action).result()


class Namespace:
    def __init__(self) -> None:
        def create() -> int:
            if libc.unshare(CLONE_NEWNET) < 0:
                raise Refused(
                    f"Cannot make a network namespace ({os.strerror(ctypes.get_errno())}). "
                    "Run as root with CAP_SYS_ADMIN, or turn isolation off."
                )
            return os.open("/proc/thread-self/ns/net", os.O_RDONLY)

        self.fd = _in_own_thread(create)

    def call(self, action: Callable[[], T]) -> T:
        def inside() -> T:
            if libc.setns(self.fd, CLONE_NEWNET) < 0:
                raise OSError(ctypes.get_errno(), "Cannot enter the network namespace")
            return action()

        return _in_own_thread(inside)

    def ip(self, *commands: str) -> None:
        if IP is None:
            raise Refused("Isolated pods need the `ip` command. Install iproute2, or turn isolation off.")
        argv, script = [IP, "-batch", "-"], "\n".join(commands)
        done = self.call(lambda: subprocess.run(argv, input=script, capture_output=True, text=True))
        if done.returncode:
            raise Refused(f"Cannot set up the pod network: {done.stderr.strip()}")

    def close(self) -> None:
        fd, self.fd = self.fd, -1
        if fd >= 0:
            os.close(fd)


class Link:
    """One pod's namespace and its cable to the router."""

    def __init__(self, router: Namespace, number: int, interface: str, decoy_bridge: bool) -> None:
        self.address = str(FIRST_POD + number)
        self.namespace = Namespace()
        self._router, self._port, self._interface = router, f"pod{number}", interface
        self._cut_peers: set[str] = set()
        decoy = ["link add name docker0 up type bridge", "addr add 172.17.0.1/16 dev docker0"]
        self.namespace.ip(
            "link set dev lo up",
            *(decoy if decoy_bridge else []),
            f"link add name {interface} address {POD_MAC} type veth peer name {self._port} address {ROUTER_MAC}"
            f" netns /proc/{os.getpid()}/fd/{router.fd}",
            f"addr add {self.address}/32 dev {interface}",
            f"link set dev {interface} up",
            f"route add default via {GATEWAY} dev {interface} onlink",
            _neighbour(GATEWAY, ROUTER_MAC, interface),
            _neighbour(NOWHERE, NOBODYS_MAC, interface),
        )
        router.ip(
            f"link set dev {self._port} up",
            f"route add {self.address}/32 dev {self._port}",
            _neighbour(self.address, POD_MAC, self._port),
        )

    def cut(self) -> None:
        self.namespace.ip(_neighbour(GATEWAY, NOBODYS_MAC, self._interface))
        self._router.ip(_neighbour(self.address, NOBODYS_MAC, self._port))

    def cut_towards(self, address: str) -> None:
        self._cut_peers.add(address)
        self.namespace.ip(f"route replace {address}/32 via {NOWHERE} dev {self._interface} onlink")

    def throttle(self, bytes_per_second: int) -> None:
        if TC is None:
            raise Refused("Slowing a pod's network down needs the `tc` command. Install iproute2.")
        rule = f"qdisc replace dev {self._interface} root tbf rate {bytes_per_second}bps burst 16kb latency 100ms"
        done = self.namespace.call(lambda: subprocess.run([TC, *rule.split()], capture_output=True, text=True))
        if done.returncode:
            raise Refused(f"Cannot slow the pod's network down: {done.stderr.strip()}")

    def mend(self) -> None:
        routes = [f"route del {address}/32" for address in self._cut_peers]
        self._cut_peers.clear()
        self.namespace.ip(_neighbour(GATEWAY, ROUTER_MAC, self._interface), *routes)
        self._router.ip(_neighbour(self.address, POD_MAC, self._port))


def _neighbour(address: str, mac: str, device: str) -> str:
    return f"neigh replace {address} lladdr {mac} dev {device} nud permanent"


class Network:
    def __init__(self) -> None:
        self._router = Namespace()
        self._numbers = itertools.count()
        self._router.ip("link set dev lo up", f"addr add {GATEWAY}/32 dev lo")
        self._router.call(lambda: Path("/proc/sys/net/ipv4/ip_forward").write_text("1"))

    def attach(self, interface: str, decoy_bridge: bool) -> Link:
        return Link(self._router, next(self._numbers), interface, decoy_bridge)

    def listen(self) -> socket.socket:
        """Open a port that every connected pod can reach."""
        return self._router.call(lambda: socket.create_server((GATEWAY, 0), backlog=1024))

    def close(self) -> None:
        self._router.close()


def free_port() -> int:
    """Below those that the kernel hands out, any of which a connection could take before the server binds it."""
    while True:
        port = 10_000 + secrets.randbelow(13_000)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port

"""Which CPUs each of torchrun's modes gives a GPU, by what sysfs says."""

from __future__ import annotations

from collections.abc import Callable, Sequence, Set
from pathlib import Path

from ..settings.job import NumaBinding

SYSFS = Path("/sys")


class CannotBind(Exception):
    """Says why a rank stays where it is."""


def cpus_near(gpu: int, addresses: Sequence[str], mode: NumaBinding, allowed: Set[int]) -> set[int]:
    """`addresses` are the GPUs' on the PCI bus, in CUDA's order. Raises CannotBind and OSError."""
    if gpu >= len(addresses):
        raise CannotBind(f"the pod sees {len(addresses)} GPUs")
    nodes = [_node_of(address) for address in addresses]
    if (node := nodes[gpu]) is None:
        raise CannotBind("the kernel does not say on which NUMA node its GPU is")
    on_node = _numbers(SYSFS / f"devices/system/node/node{node}/cpulist")
    if mode == "socket":
        sockets = set(map(_socket_of, on_node))
        on_node = {cpu for cpu in allowed if _socket_of(cpu) in sockets}
    if not (near := on_node & set(allowed)):
        raise CannotBind(f"the pod has no CPU on NUMA node {node}")
    place, sharers = nodes[:gpu].count(node), nodes.count(node)
    if mode == "exclusive":
        cores = _grouped(near, _core_of)
        each, extra = divmod(len(cores), sharers)
        if not each:
            raise CannotBind(f"the pod has more GPUs than cores on NUMA node {node}")
        first = place * each + min(place, extra)
        return set().union(*cores[first : first + each + (place < extra)])
    if mode == "core-complex":
        complexes = sorted(_grouped(near, _last_cache_of), key=len, reverse=True)
        return complexes[place % len(complexes)]
    return near


def _node_of(address: str) -> int | None:
    node = int((SYSFS / "bus/pci/devices" / address / "numa_node").read_text())
    if node >= 0:
        return node
    # Many virtual machines do not tell. Where there are several nodes, a guess would crowd every rank onto one.
    online = _numbers(SYSFS / "devices/system/node/online")
    return min(online) if len(online) == 1 else None


def _cpu(number: int) -> Path:
    return SYSFS / f"devices/system/cpu/cpu{number}"


def _socket_of(cpu: int) -> int:
    return int((_cpu(cpu) / "topology/physical_package_id").read_text())


def _core_of(cpu: int) -> int:
    return min(_numbers(_cpu(cpu) / "topology/thread_siblings_list"))


def _last_cache_of(cpu: int) -> int:
    caches = [each for each in _cpu(cpu).glob("cache/index*") if (each / "type").read_text().strip() != "Instruction"]
    if not caches:
        raise CannotBind("the kernel does not say which cores share a cache")
    last = max(caches, key=lambda cache: int((cache / "level").read_text()))
    return min(_numbers(last / "shared_cpu_list"))


def _grouped(cpus: set[int], key: Callable[[int], int]) -> list[set[int]]:
    groups: dict[int, set[int]] = {}
    for cpu in cpus:
        groups.setdefault(key(cpu), set()).add(cpu)
    return [groups[name] for name in sorted(groups)]


def _numbers(file: Path) -> set[int]:
    """From a list such as `0-3,8`."""
    spans = (span.split("-") for span in file.read_text().strip().split(",") if span)
    return {number for span in spans for number in range(int(span[0]), int(span[-1]) + 1)}

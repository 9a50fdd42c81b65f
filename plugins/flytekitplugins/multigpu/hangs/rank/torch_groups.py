"""What is known of each of torch's process groups, and of the threads that use it."""

from __future__ import annotations

import contextlib
import threading
import weakref
from dataclasses import dataclass
from typing import Any

from ..core.rank_messages import OUT_OF_THE_WAY
from ..core.reports import WORLD, Wait, pack_ranks
from . import collectives
from .progress import ThreadWait
from .traffic import Traffic


@dataclass(eq=False)
class Use:
    """The latest use of a group for collectives, or for sending to or receiving from one peer."""

    group: Group
    operation: str = ""
    """Empty for collectives."""
    peer: int | None = None
    """Its place in the group."""
    thread: threading.Thread | None = None
    timeout: float = 0.0
    """One that was given to the call itself."""
    unclaimed: int = 0
    """How many asynchronous operations were begun since anybody last asked for the end of one."""
    passed: bool = False
    """Whether the thread has gone on to something else since."""

    def is_left_open(self, pending: int) -> bool:
        """As a receive for a message to stop is, which may stay pending for the whole job."""
        return self.passed and self.operation != "send" and pending <= self.unclaimed


class Group:
    """Keeps neither torch's group nor its backends alive, so that destroying it closes its sockets."""

    def __init__(self, groups: Groups, native: Any, traffic: Traffic) -> None:
        self._groups = groups
        self._native = weakref.ref(native)
        self.name: str = groups.world.pg_names[native]
        self.traffic = traffic
        self.collectives = Use(self)
        self.transfers: dict[tuple[str, int | None], Use] = {}
        self.transfer_count = 0
        self.surplus = 0
        """By how much monitored barriers have put Gloo's count ahead of the other ranks'."""
        self.meetings = collectives.Meetings()
        self.calls_ended = 0
        """Of those that `traffic` counts as begun."""
        self.devices: dict[str, Any] = {}
        """For each backend, by name, one of its devices."""
        with contextlib.suppress(RuntimeError):
            config = groups.world.pg_backend_config.get(native, "")
            names = dict(pair.split(":") for pair in config.split(",") if pair)
            self.devices = {names.get(device.type, ""): device for device in native._device_types}
        self.is_read: bool | None = None
        """Whether its progress can be read. None until that has been tried."""
        self.made_with = 0.0
        """Its timeout then."""
        self.asked_for = 0.0
        """A timeout that the author gave to a library, whether or not that has passed it on."""
        self.not_the_authors = {0.0, float(OUT_OF_THE_WAY)}
        """Timeouts that this package or a library chose."""
        self.first_gloo_id = 0
        """Lower ids in Gloo's recorder belong to older groups, which may have had the same name."""

    @property
    def exists(self) -> bool:
        return self._native() in self._groups.world.pg_names

    @property
    def is_world(self) -> bool:
        return self._native() is self._groups.world.default_pg

    @property
    def label(self) -> str:
        if self.is_world:
            return WORLD
        description = getattr(self._native(), "group_desc", "undefined")
        return self.name if description == "undefined" else f"{self.name} ({description})"

    def backend(self, name: str) -> Any:
        """None if the group has no such backend, or is gone."""
        if name not in self.devices or (native := self._native()) is None:
            return None
        backend = native._get_backend(self.devices[name])
        return getattr(backend, "wrapped_pg", backend)  # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps it.

    def sequence(self, name: str) -> int:
        """How many operations the backend has begun. Gloo counts sends and receives too, and NCCL does not."""
        with contextlib.suppress(RuntimeError, AttributeError):  # Not every backend counts.
            return int(self.backend(name)._get_sequence_number_for_group())
        return 0

    def entered(self) -> int:
        """How many collectives it has begun, in the backend that has begun the fewest but some."""
        gloo = self.sequence("gloo") and self.sequence("gloo") - self.transfer_count - self.surplus
        return min((count for count in (gloo, self.sequence("nccl")) if count > 0), default=0)

    def timeout(self) -> float:
        """The one in force, which `set_timeout` may have changed."""
        with contextlib.suppress(RuntimeError, AttributeError, ValueError):
            return float(max(self.backend(name).options._timeout.total_seconds() for name in self.devices))
        return self.made_with

    def transfer(self, operation: str, peer: int | None) -> Use:
        return self.transfers.get((operation, peer)) or self.transfers.setdefault(
            (operation, peer), Use(self, operation, peer)
        )

    def wait(self, use: Use, operation: str, **details: Any) -> ThreadWait:
        ranks = self._groups.world.pg_group_ranks.get(self._native(), {})
        members = self._groups.pack([rank for rank, place in ranks.items() if use.peer in (None, place)])
        if use.operation:
            wait = Wait("transfer", operation, members=members, **details, **self.allowance(use))
        else:
            wait = Wait("collective", operation, self.label, members, **details, **self.allowance(use))
        return ThreadWait(use.thread, wait, self.traffic)

    def allowance(self, use: Use) -> dict[str, Any]:
        """As fields of a Wait."""
        timeouts = {self.timeout(), use.timeout}
        if authors := (timeouts - self.not_the_authors) | ({self.asked_for} - {0.0}):
            return {"allowance": max(authors), "is_authors": True}
        return {"allowance": max(timeouts)} if max(timeouts) > OUT_OF_THE_WAY else {}


class Groups:
    """The job's groups that exist now."""

    def __init__(self, c10d: Any, world_size: int) -> None:
        self._c10d = c10d
        self._world_size = world_size
        self._known: weakref.WeakKeyDictionary[Any, Group] = weakref.WeakKeyDictionary()
        self.foreign = False
        """Whether the code made a world of its own, whose ranks are not the job's."""

    @property
    def world(self) -> Any:
        return self._c10d._world

    def add(self, native: Any, traffic: Traffic) -> Group:
        return self._known.setdefault(native, Group(self, native, traffic))

    def find(self, native: Any) -> Group | None:
        group = self._known.get(native)
        if group is None and not self.foreign and native in self.world.pg_names:  # As from `split_group`.
            with contextlib.suppress(KeyError):  # It may be destroyed meanwhile.
                return self.add(native, Traffic())
        return group

    def current(self) -> list[Group]:
        return [group for native in self.world.pg_names.copy() if (group := self.find(native))]

    def pack(self, ranks: list[int]) -> str:
        return "" if len(ranks) == self._world_size else pack_ranks(ranks)

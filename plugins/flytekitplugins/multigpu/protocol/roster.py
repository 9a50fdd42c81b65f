"""Which pods there are, and which of them can host ranks."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from ..settings.job import JobRequest
from .failure import Failure
from .messages import Heartbeat, Hello, PodAssignment, Ready

LOOPBACK = "127.0.0.1"


@dataclass
class Member:
    hello: Hello
    last_heard: float
    heartbeat: Heartbeat = field(default_factory=Heartbeat)
    ready: Ready | None = None
    unfit: Failure | None = None
    leaving: bool = False
    full_disk: str = ""

    @property
    def index(self) -> int:
        return self.hello.index

    @property
    def name(self) -> str:
        return self.hello.name

    @property
    def label(self) -> str:
        return f"pod {self.name}" + (f" (node {self.hello.node})" if self.hello.node else "")

    @property
    def usable(self) -> bool:
        return self.ready is not None and self.unfit is None and not self.leaving


class Roster:
    def __init__(
        self, job: JobRequest, lead_index: int = 0, name_of: Callable[[int], str] = "number {}".format
    ) -> None:
        """`name_of` gives the name of a pod that has not connected."""
        self.lead_index = lead_index
        self._name_of = name_of
        self.indexes = range(job.pods)
        self.members: dict[int, Member] = {}
        self.last_steps: dict[int, str] = {}
        """What is known of pods that are not connected."""
        self.departed: set[int] = set()
        self._lost: dict[int, Hello] = {}
        self._superseded: set[str] = set()
        self._incarnations: dict[int, str] = {}

    @property
    def lead(self) -> Member:
        return self.members[self.lead_index]

    def refusal(self, hello: Hello) -> str | None:
        if hello.index not in self.indexes and hello.index != self.lead_index:
            return f"the job has no pod number {hello.index}"
        if hello.index == self.lead_index and self.lead_index in self.members:
            return "the job already has its lead"
        if hello.incarnation in self._superseded:
            return "another pod has taken its place"
        return None

    def has_restarted(self, hello: Hello) -> bool:
        """Whether its container died without SIGTERM, and runs again. A pod that replaces another has a new address."""
        lost = self._lost.pop(hello.index, None)
        return lost is not None and lost.address == hello.address and lost.incarnation != hello.incarnation

    def add(self, hello: Hello, now: float) -> Member:
        previous = self._incarnations.get(hello.index, hello.incarnation)
        if previous != hello.incarnation:
            self._superseded.add(previous)
        self._incarnations[hello.index] = hello.incarnation
        self.members[hello.index] = Member(hello, now)
        return self.members[hello.index]

    def remove(self, member: Member, how: str) -> None:
        del self.members[member.index]
        self.departed.add(member.index)
        if not member.leaving:
            self._lost[member.index] = member.hello
        self.last_steps[member.index] = f"it was there, but {how}"

    def hosts(self) -> list[Member]:
        """The connected pods that are meant to host ranks, by index."""
        return [self.members[index] for index in sorted(self.members) if index in self.indexes]

    def usable(self) -> list[Member]:
        return [member for member in self.hosts() if member.usable]

    def name_of(self, index: int) -> str:
        return self.members[index].name if index in self.members else self._name_of(index)

    def step_of(self, index: int) -> str:
        if index in self.members:
            return self.members[index].heartbeat.step or "connected"
        return self.last_steps.get(index, "no sign of it: it may be pending, or pulling its image")

    def address_of(self, member: Member, among: list[Member]) -> str:
        """The lead's host has many addresses; the right one is the one at which pods on other hosts reached it."""
        if member.hello.address != LOOPBACK:
            return member.hello.address
        dialled = [other.hello.lead_address for other in among if other is not member]
        return next((address for address in dialled if address != LOOPBACK), LOOPBACK)

    def assignments(self, chosen: list[Member]) -> tuple[PodAssignment, ...]:
        assignments, first_rank = [], 0
        for member in chosen:
            slots = member.ready.slots if member.ready else 0
            assignments.append(
                PodAssignment(member.index, member.name, self.address_of(member, chosen), first_rank, slots)
            )
            first_rank += slots
        return tuple(assignments)

"""When ranks have only lost a peer or given up waiting for one, finds out where the silent ones are."""

from __future__ import annotations

from collections.abc import Mapping, Set
from dataclasses import replace

from ..hangs.core.reports import RankState, RankStatesReply, RankStatesRequest, StackGroup
from ..hangs.core.wording import Scene
from ..protocol.actions import Action, Send
from ..protocol.messages import PodAssignment

# The hang watch counts its own requests from 1.
_REQUEST_NUMBER = 2**31


class Inquiry:
    """One look at every rank, taken while the absent ones are still where the others missed them."""

    def __init__(self, round: int, assignments: Mapping[int, PodAssignment]) -> None:
        self._round = round
        self._assignments = assignments
        self._unheard = set(assignments)
        self._states: dict[int, RankState] = {}
        self._ranks_with: dict[StackGroup, list[int]] = {}

    @property
    def is_complete(self) -> bool:
        return not self._unheard

    def requests(self) -> list[Action]:
        return [Send(index, RankStatesRequest(self._round, _REQUEST_NUMBER)) for index in self._assignments]

    def heard(self, index: int, reply: RankStatesReply) -> None:
        if reply.number != _REQUEST_NUMBER or index not in self._unheard:
            return
        self._unheard.remove(index)
        ranks = self._assignments[index].ranks
        self._states.update((state.rank, state) for state in reply.states if state.rank in ranks)
        for stack in reply.stacks:
            self._ranks_with.setdefault(replace(stack, ranks=()), []).extend(r for r in stack.ranks if r in ranks)

    def absent(self, ended: Set[int], gave_up: Set[int]) -> set[int]:
        """The ranks that were not waiting for their peers. One may have arrived since, found them gone, and failed."""
        own = [(stack, ranks) for stack, ranks in self._ranks_with.items() if not stack.child]
        waiting = {rank for stack, ranks in own if stack.awaits == "peers" for rank in ranks}
        waiting.update(rank for rank, state in self._states.items() if state.waits and not state.runs_on)
        elsewhere = {rank for pod in self._assignments.values() for rank in pod.ranks} - waiting
        in_own_code = {rank for stack, ranks in own if stack.location for rank in ranks}
        return (elsewhere - ended) or (elsewhere & in_own_code) - gave_up

    def scene(self, failed: Set[int]) -> Scene:
        pods = tuple(self._assignments.values())
        states = [self._states.get(rank) or RankState(rank) for pod in pods for rank in pod.ranks]
        stacks = [replace(stack, ranks=tuple(ranks)) for stack, ranks in self._ranks_with.items() if ranks]
        return Scene(pods, states, stacks, self._unheard, failed)

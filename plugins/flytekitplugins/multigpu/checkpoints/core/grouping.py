"""Decides, for a whole round, which calls of `save` make one checkpoint, when files are copied, and what is whole.

Messages and the time go in, messages for pods come out, and there is no I/O. A rank that has not called may be late or
may never call. Only evidence tells: it has begun a collective that comes after the call, or it has returned.
"""

from __future__ import annotations

import enum
import math
from collections import defaultdict
from dataclasses import dataclass, field

from ...protocol.failure import name_ranks
from ...protocol.wire import Message
from . import messages as c
from .format import Name

RULE = "Call checkpoints.save on every rank with the same step, or on the same few ranks each time"
# How long a save waits for a rank that has never called. Where there are collectives, one will soon tell more.
WAIT_WITHOUT_COLLECTIVES = 5.0
WAIT_WITH_COLLECTIVES = 60.0
# Ranks may be this far apart without it meaning anything.
_SKEW = 1.0
_MOST_UNDECIDED = 4
_MOST_REMEMBERED = 1000


class _State(enum.Enum):
    OPEN = enum.auto()
    WHOLE = enum.auto()
    VOID = enum.auto()


@dataclass
class _Copying:
    """The pods on one volume. The first copies, the others then check that they see the same, and all are released."""

    ranks: list[int]
    awaited: set[int]
    """Parts."""
    held_back: list[tuple[int, c.TakeSnapshot]]
    outcome: tuple[c.Outcome, str] = (c.Outcome.DONE, "")


@dataclass
class _Save:
    id: c.SaveId
    first: c.SaveWanted
    began: float
    follows_a_collective: bool
    calls: dict[int, c.SaveWanted] = field(default_factory=dict)
    steps: dict[int, int] = field(default_factory=dict)
    """By pod."""
    waiting: dict[int, set[int]] = field(default_factory=dict)
    """By pod, the ranks whose files are not being copied yet."""
    volumes: dict[int, str] = field(default_factory=dict)
    went_on: set[int] = field(default_factory=set)
    contributors: set[int] = field(default_factory=set)
    parts: int = 0
    copied_at: float = math.inf
    copying: list[_Copying] = field(default_factory=list)
    early_pods: set[int] = field(default_factory=set)
    inspections: dict[int, c.Found | None] | None = None
    state: _State = _State.OPEN

    @property
    def is_uneven(self) -> bool:
        return len(set(self.steps.values())) > 1


class Grouper:
    def __init__(self, round: int, pods: int, world: int, longest_wait: float) -> None:
        """`longest_wait` bounds every wait for a rank that may never call, and must be within the hang limits."""
        self._round = round
        self._pods = pods
        self._world = world
        self._longest_wait = longest_wait
        self._ranks_of: dict[int, tuple[int, ...]] = {}
        self._pod_of: dict[int, int] = {}
        self._saves: dict[c.SaveId, _Save] = {}
        self._last_name: Name | None = None
        self._last_counts: dict[int, dict[str, int]] = {}
        self._last_save: dict[int, _Save] = {}
        self._contributors: set[int] = set()
        """Ranks that have saved files which no lower rank saw."""
        self._left_out: set[int] = set()
        """Ranks without which a save was taken for whole."""
        self._sites: set[str] = set()
        self._not_awaited: set[int] = set()
        self._miscounting: set[int] = set()
        self._own_paths: set[int] = set()
        """Pods that save another path than the first caller's."""
        self._ended: dict[int, c.Ending] = {}
        self._broke_at = math.inf
        self._uneven_is_usual = False
        self._doubts: set[tuple[bool, bool]] = set()
        self._out: list[tuple[int, Message]] = []

    def handle(self, now: float, message: Message) -> None:
        """Only takes note, so that a large job's many messages can share one `advance`."""
        save = self._saves.get(getattr(message, "save", None))  # type: ignore[arg-type]
        match message:
            case c.PodRanks(position, ranks):
                self._ranks_of[position] = ranks
                self._pod_of.update(dict.fromkeys(ranks, position))
            case c.SaveCalled():
                self._called(now, message)
            case c.RanksEnded(ranks, how):
                for rank in ranks:
                    self._ended.setdefault(rank, how)
                self._broke_at = min(self._broke_at, math.inf if how == c.Ending.RETURNED else now)
            case c.VolumeSeen(_, position, volume) if save:
                save.volumes.setdefault(position, volume)
            case c.RanksWentOn(_, ranks) if save:
                save.went_on.update(ranks)
                self._not_awaited.difference_update(ranks)
            case c.SnapshotTaken() if save:
                self._taken(save, message)
            case c.PathInspected(_, position, found) if save and save.inspections is not None:
                save.inspections[position] = found

    def advance(self, now: float) -> list[tuple[int, Message]]:
        """Returns messages, each with the position of its pod. Call it after messages, and as time passes."""
        for save in self._unsettled():
            for pods in self._by_volume(save):
                self._copy_when_ready(now, save, pods)
            # A pod that has yet to be asked for its part would ignore the decision, and might be the last to upload.
            if save.state == _State.OPEN and not (save.waiting or any(each.held_back for each in save.copying)):
                self._decide(now, save)
            if save.state == _State.OPEN:
                self._doubt_silence(now, save, self._wait_in(save))
        out, self._out = self._out, []
        return out

    def _unsettled(self) -> list[_Save]:
        return [save for save in self._saves.values() if save.state == _State.OPEN]

    # Which save a call belongs to.

    def _called(self, now: float, called: c.SaveCalled) -> None:
        rank, call, position = called.rank, called.call, called.position
        follows_a_collective = any(call.counts.values()) and call.counts != self._last_counts.get(rank)
        before = self._last_save.get(rank)
        if before and before.state == _State.OPEN and before.is_uneven and not follows_a_collective:
            self._doubt(_uneven(before))
            self._void(before)
        elif before and follows_a_collective:
            before.went_on.add(rank)
        save = self._match(called, follows_a_collective) or self._open(now, call, follows_a_collective)
        self._last_counts[rank], self._last_save[rank] = call.counts, save
        for other in self._unsettled():
            if other is not save and is_further(call.counts, other.first.counts):
                other.went_on.add(rank)
        if save.state == _State.VOID:
            self._out.append((position, c.AnswerRanks((rank,), c.Outcome.DONE)))
            return
        if rank in save.went_on:
            self._miscounting.add(rank)
        if rank in self._not_awaited:
            # It wrote while the other saves were copied, so they may hold its files of another step.
            self._not_awaited.discard(rank)
            for other in self._unsettled():
                if other is not save and position in other.early_pods:
                    self._void(other)
        if position not in save.steps:
            self._own_paths.discard(position)
            if call.path != save.first.path:
                self._own_paths.update((position, self._pod_of[min(save.calls)]))
            save.volumes[position] = call.volume
        save.calls[rank], save.steps[position] = call, call.step
        save.waiting.setdefault(position, set()).add(rank)
        save.state, save.inspections = _State.OPEN, None
        self._refuse_different_steps(position)

    def _match(self, called: c.SaveCalled, follows_a_collective: bool) -> _Save | None:
        """Pods may number their steps differently. Calls between the same two collectives are still one save."""
        call, position = called.call, called.position
        free = [save for save in self._saves.values() if called.rank not in save.calls]
        same_step = [save for save in free if save.steps.get(position, save.id.step) == call.step]
        same_point = [
            save
            for save in free
            if follows_a_collective and save.follows_a_collective and save.first.counts == call.counts
        ]
        ranked = (
            *(save for save in same_step if save.first.counts == call.counts and save.state != _State.VOID),
            *(save for save in same_point if position not in save.steps and save.state == _State.OPEN),
            *(save for save in same_step if called.rank not in save.went_on and save.state != _State.VOID),
            *reversed(same_step),
        )
        save = ranked[0] if ranked else None
        if save and save.state == _State.VOID:
            save.calls[called.rank] = call
        return save

    def _open(self, now: float, call: c.SaveWanted, follows_a_collective: bool) -> _Save:
        self._last_name = Name.following(self._last_name, self._round, call.step)
        save = _Save(c.SaveId(*self._last_name), call, now, follows_a_collective)
        self._saves[save.id] = save
        self._to_all(c.SaveBegun(save.id, call))
        # A rank that has saved before may only be behind. Nothing else is worth the room in the store.
        hopeless = [each for each in self._unsettled() if not each.waiting and not self._is_catching_up(each)]
        for each in hopeless[:-_MOST_UNDECIDED]:
            self._void(each)
        for each in list(self._saves.values())[:-_MOST_REMEMBERED]:
            if each.state != _State.OPEN and not each.copying:
                del self._saves[each.id]
        return save

    def _is_catching_up(self, save: _Save) -> bool:
        return all(rank in self._last_save and not self._is_past(save, rank) for rank in self._missing(save))

    def _refuse_different_steps(self, position: int) -> None:
        saves = [save for save in self._unsettled() if position in save.waiting]
        ranks = tuple(rank for save in saves for rank in save.waiting[position])
        is_stuck = all(save.went_on.isdisjoint(ranks) for save in saves)
        if len(saves) > 1 and len(ranks) == len(self._ranks_of[position]) and is_stuck:
            steps = sorted(save.steps[position] for save in saves)
            reason = f"The ranks of one pod are saving different steps, from {steps[0]} to {steps[-1]}. {RULE}"
            self._out.append((position, c.AnswerRanks(ranks, c.Outcome.MISUSE, reason)))
            for save in saves:
                del save.waiting[position]
                self._void(save)

    # When its files are copied.

    def _copy_when_ready(self, now: float, save: _Save, pods: list[int]) -> None:
        """The copy waits for every rank that sees the files, because until it comes it may still be writing."""
        absent, early = [], False
        lowest = self._ranks_of[min(save.waiting.keys() & pods)][0]
        for pod in pods:
            for rank in self._ranks_of.get(pod, (-1,)):
                if rank in save.calls:
                    continue
                # The lowest rank commonly writes, for however long, while the others are already here.
                is_expected = rank in self._last_save or rank in (0, lowest)
                if not self._is_past(save, rank) or rank in self._miscounting:
                    if self._is_awaited(now, save, rank, for_good=is_expected and pod in save.volumes):
                        return
                    absent.append(rank)
                early = early or is_expected
        early = early or bool(absent)
        self._not_awaited.update(rank for rank in absent if rank not in self._last_save)
        orders, ranks, seen = [], [], set()
        for pod in sorted(set(pods) & save.waiting.keys()):
            by_path = defaultdict(list)
            for rank in sorted(save.waiting.pop(pod)):
                by_path[save.calls[rank].path].append(rank)
                ranks.append(rank)
            sources = [self._source(save, pod, same) for same in by_path.values()]
            for source in sources:
                if source.identity not in seen and any(save.calls[rank].has_files for rank in source.ranks):
                    seen.add(source.identity)
                    save.contributors.add(source.ranks[0])
            orders.append((pod, c.TakeSnapshot(save.id, save.parts, tuple(sources), early=early)))
            save.parts += 1
            self._out.append((pod, c.AnswerRanks(tuple(rank for s in sources for rank in s.ranks), c.Outcome.WORKING)))
            if early:
                save.early_pods.add(pod)
        self._contributors |= save.contributors
        save.copied_at = min(save.copied_at, now)
        save.copying.append(_Copying(ranks, {order.part for _, order in orders}, orders[1:]))
        self._out.append(orders[0])

    def _by_volume(self, save: _Save) -> list[list[int]]:
        """The pods of each volume on which a rank waits. A pod that has not yet said may be on the first caller's."""
        groups: dict[str | int, list[int]] = {save.volumes[pod] or pod: [] for pod in save.waiting}
        for pod in range(self._pods if groups else 0):
            volume = save.volumes.get(pod, save.first.volume) or pod
            if volume in groups and (pod in save.steps or pod not in self._own_paths):
                groups[volume].append(pod)
        return list(groups.values())

    def _is_awaited(self, now: float, save: _Save, rank: int, *, for_good: bool) -> bool:
        last = self._last_save.get(rank)
        if rank in self._ended or (last and rank in last.waiting.get(self._pod_of[rank], ())):
            return False
        if for_good and rank not in save.went_on:
            return True
        return rank not in self._not_awaited and now < save.began + self._wait_in(save)

    def _wait_in(self, save: _Save) -> float:
        uses_collectives = any(save.first.counts.values())
        return min(self._longest_wait, WAIT_WITH_COLLECTIVES if uses_collectives else WAIT_WITHOUT_COLLECTIVES)

    def _source(self, save: _Save, position: int, ranks: list[int]) -> c.Source:
        call = save.calls[ranks[0]]
        return c.Source(call.path, tuple(ranks), call.volume or f"{position} {call.path}")

    def _taken(self, save: _Save, taken: c.SnapshotTaken) -> None:
        copying = next((each for each in save.copying if taken.part in each.awaited), None)
        if copying is None:
            return
        copying.awaited.remove(taken.part)
        held_back, copying.held_back = copying.held_back, []
        if taken.outcome == c.Outcome.DONE:
            for pod, order in held_back:
                self._out.append((pod, c.TakeSnapshot(save.id, order.part, order.sources, taken.text, order.early)))
        else:
            copying.outcome = taken.outcome, taken.text
            copying.awaited.difference_update(order.part for _, order in held_back)
            self._void(save)
        if not copying.awaited:
            save.copying.remove(copying)
            self._answer(copying.ranks, *copying.outcome)

    # Whether it is whole.

    def _decide(self, now: float, save: _Save) -> None:
        if save.is_uneven and not self._uneven_is_usual:
            if not all(self._is_past(save, rank) for rank in save.calls):
                self._doubt(_uneven(save), quiet=True)
                return
            self._uneven_is_usual = True
        if len(save.calls) == self._world:
            self._whole(save)
            return
        missing = self._missing(save)
        if any(rank in self._ended and not self._is_past(save, rank) for rank in missing):
            self._doubt_silence(now, save, WAIT_WITHOUT_COLLECTIVES, skew=-1.0)
            self._void(save)
        elif lacking := [rank for rank in missing if rank in self._contributors and self._skipped(save, rank)]:
            self._doubt(
                f"{name_ranks(save.calls)} called checkpoints.save for step {save.id.step} without "
                f"{name_ranks(lacking)}, whose files another call saved",
                withdraws=not self._left_out.isdisjoint(save.contributors),
            )
        elif all(self._is_past(save, rank) for rank in missing):
            self._inspect(save)

    def _inspect(self, save: _Save) -> None:
        """Ranks that do not call may still have written at that path."""
        if save.inspections is None:
            taken = {save.volumes[pod] for pod in save.steps} - {""}
            elsewhere = [p for p in range(self._pods) if p not in save.steps and save.volumes.get(p) not in taken]
            save.inspections = dict.fromkeys([*elsewhere, *save.early_pods])
            self._out += [(pod, c.SaveIsInspected(save.id)) for pod in save.steps if save.inspections]
            for pod in save.inspections:
                own = (call.path for rank, call in save.calls.items() if self._pod_of[rank] == pod)
                self._out.append((pod, c.InspectPath(save.id, next(own, save.first.path), pod in save.early_pods)))
        if all(save.inspections.values()):
            self._left_out.update(self._missing(save))
            self._sites.add(save.first.site)
            self._whole(save)

    def _whole(self, save: _Save) -> None:
        save.state = _State.WHOLE
        distinct: dict[object, c.Found] = {}
        for found in (save.inspections or {}).values():
            if found and found.digests and len(distinct) < _MOST_UNDECIDED:
                distinct.setdefault((found.same_disk, *found.digests.items()), found)
        self._to_all(c.SaveIsWhole(save.id, save.parts, len(save.calls) < self._world, tuple(distinct.values())))
        for older in list(self._saves.values()):
            if older.id.name < save.id.name and older.state == _State.WHOLE and not older.copying:
                del self._saves[older.id]

    def _void(self, save: _Save) -> None:
        if save.state != _State.VOID:
            save.state = _State.VOID
            waiting, save.waiting = save.waiting, {}
            self._answer([rank for ranks in waiting.values() for rank in ranks], c.Outcome.DONE, "")
            self._to_all(c.SaveIsVoid(save.id))

    def _missing(self, save: _Save) -> list[int]:
        return [rank for rank in range(self._world) if rank not in save.calls]

    def _is_past(self, save: _Save, rank: int) -> bool:
        ending = self._ended.get(rank)
        if rank in save.went_on or ending == c.Ending.RETURNED:
            return True
        # One that never called before was not going to now. But a crash may have cut its file short.
        is_as_before = save.first.site in self._sites and not save.early_pods
        return bool(ending) and rank in self._left_out and (ending == c.Ending.PREEMPTED or is_as_before)

    def _skipped(self, save: _Save, rank: int) -> bool:
        last = self._last_save.get(rank)
        return self._is_past(save, rank) or (last is not None and last.id.name > save.id.name)

    def _doubt_silence(self, now: float, save: _Save, wait: float, skew: float = _SKEW) -> None:
        """A saver that has gone on to a collective waits there for the others, who are then only late."""
        silent = [rank for rank in self._missing(save) if rank not in self._last_save and rank not in save.went_on]
        has_saved_again = any(self._last_save[rank] is not save for rank in save.calls)
        is_alone = min(now, self._broke_at) > save.copied_at + wait and save.went_on.isdisjoint(save.calls)
        if silent and save.contributors and (is_alone or (has_saved_again and now > save.copied_at + skew)):
            self._doubt(
                f"{name_ranks(save.calls)} called checkpoints.save for step {save.id.step} and {name_ranks(silent)} "
                "did not, and no collective shows whether that is meant"
            )

    def _doubt(self, reason: str, *, withdraws: bool = False, quiet: bool = False) -> None:
        if (key := (withdraws, quiet)) not in self._doubts:
            self._doubts.add(key)
            self._out.append((0, c.SavesAreUnclear(f"{reason}. {RULE}", withdraws, quiet)))

    def _answer(self, ranks: list[int], outcome: c.Outcome, text: str) -> None:
        by_pod = defaultdict(list)
        for rank in ranks:
            by_pod[self._pod_of[rank]].append(rank)
        self._out += [(pod, c.AnswerRanks(tuple(own), outcome, text)) for pod, own in by_pod.items()]

    def _to_all(self, message: Message) -> None:
        self._out += [(position, message) for position in range(self._pods)]


def is_further(counts: dict[str, int], than: dict[str, int]) -> bool:
    return any(counts.get(group, 0) > count for group, count in than.items())


def _uneven(save: _Save) -> str:
    steps = sorted(save.steps.values())
    return f"pods give checkpoints.save different steps, from {steps[0]} to {steps[-1]}, with no collective after them"

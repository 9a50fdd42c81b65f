"""Reads torch's two flight recorders, Gloo's and NCCL's, for the operations that are pending in each group."""

from __future__ import annotations

import contextlib
import json
import os
import re
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from ...system import thread_frames
from ..core.rank_messages import BUFFER_VARIABLES
from .progress import ThreadWait
from .task_threads import is_main_or_native
from .torch_groups import Group

# For the other operations, ranks may rightly pass tensors of different shapes.
_SAME_SHAPE_EVERYWHERE = ("all_reduce", "broadcast")
_BLOCKING_WAIT_VARIABLES = ("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT")
_NCCL_TRANSFER = re.compile(r"nccl:(send|recv) \d+(?:->|<-)(\d+)")
_NCCL_OPERATION = "a NCCL operation"

Status = tuple[int, int]
"""The numbers of a group's operation that was last enqueued, and of the one that was last seen to end."""
Entry = dict[str, Any]


class Unreadable(Exception):
    """Says why."""


class Recorder:
    """Statuses are cheap, and touch no GPU. Entries are slow."""

    _function: str

    def __init__(self, native: Any) -> None:
        self._native = native
        self.statuses: dict[int, Status] = {}
        """By an id that means nothing to another rank."""

    def check(self) -> None:
        """Raises Unreadable."""
        if (name := next((name for name in BUFFER_VARIABLES if name in os.environ), "")) and os.environ[name] == "0":
            raise Unreadable(f"{name} is 0")
        self.read()

    def read(self) -> dict[int, Status]:
        names = ("last_enqueued_collective", "last_completed_collective")
        return dict(
            self._dump(lambda dump: {int(k): tuple(int(s[n]) for n in names) for k, s in dump["pg_status"].items()})
        )

    def _entries(self) -> list[Entry]:
        return list(self._dump(lambda dump: dump.get("entries", []), entries=True))

    def _dump(self, take: Callable[[Any], Any], *, entries: bool = False) -> Any:
        try:
            return take(json.loads(getattr(self._native, self._function)(includeCollectives=entries, onlyActive=False)))
        except Exception as error:
            raise Unreadable(f"{self._function} fails with {error!r}") from error


class GlooRecorder(Recorder):
    _function = "_dump_fr_trace_json"

    def __init__(self, native: Any) -> None:
        super().__init__(native)
        self._names: dict[int, str] = {}
        self._examined: dict[int, tuple[Status, list[Entry]]] = {}
        """The pending entries at that status. A heartbeat's entries soon push them out of the recorder."""

    def check_group(self, group: Group) -> None:
        if not isinstance(group.backend("gloo"), self._native.ProcessGroupGloo):
            raise Unreadable("another implementation stands in for torch's")
        recorded = group.sequence("gloo") - group.transfer_count
        if recorded > 2 and not group.meetings.has_met(group.name) and not self.read():
            raise Unreadable("it has recorded nothing")

    def next_id(self) -> int:
        """No group that is yet to be made will have a lower one."""
        with contextlib.suppress(Unreadable):
            return max(self.read(), default=-1) + 1
        return 0

    def group_of(self, key: int, groups: list[Group]) -> Group | None:
        """Only the entries tell."""
        if key not in self._names:
            self._examine()
        name = self._names.setdefault(key, "")
        return next((group for group in groups if group.name == name and key >= group.first_gloo_id), None)

    def waits(self, groups: list[Group], matters: Callable[[threading.Thread | None], bool]) -> Iterator[ThreadWait]:
        """Gloo's collectives can end out of order, so only their entries show what is really pending."""
        for key, status in self.statuses.items():
            if status[0] != status[1] and (group := self.group_of(key, groups)) and matters(group.collectives.thread):
                if key not in self._examined or self._examined[key][0] != status:
                    self._examine()
                if (pending := self._examined[key][1]) and not group.collectives.is_left_open(len(pending)):
                    entry = pending[0]
                    operation = entry["profiling_name"].removeprefix("gloo:")
                    if operation in _SAME_SHAPE_EVERYWHERE and len(entry["input_sizes"]) == 1:
                        operation += f" of {entry['input_dtypes'][0]}{entry['input_sizes'][0]}"
                    yield group.wait(group.collectives, operation, number=entry["collective_seq_id"])

    def _examine(self) -> None:
        pending: dict[int, list[Entry]] = {}
        for entry in self._entries():
            self._names[entry["pg_id"]] = entry["process_group"][0]
            if not entry["retired"]:
                pending.setdefault(entry["pg_id"], []).append(entry)
        for key, status in self.statuses.items():
            if key not in self._examined or self._examined[key][0] != status:
                self._examined[key] = status, pending.get(key, [])


class NcclRecorder(Recorder):
    _function = "_dump_nccl_trace_json"

    def __init__(self, native: Any, call_that_may_block: Callable[[Callable[[], None]], None]) -> None:
        super().__init__(native)
        self._call_that_may_block = call_that_may_block
        self._examined: dict[int, tuple[tuple[Status, int, int], list[Entry]]] = {}
        self._never_enqueued: dict[int, int] = {}
        """By group: a count of collectives that is ahead of the status although no call is under way."""
        self._places: dict[int, tuple[int, object]] = {}
        self._transfers_at_capture: int | None = None
        """While a CUDA graph is captured."""
        self._has_captured_transfers = False

    def check(self) -> None:
        # In this mode there is no watchdog, which is what marks NCCL's operations as complete.
        for name in _BLOCKING_WAIT_VARIABLES:
            if os.environ.get(name, "0") != "0":
                raise Unreadable(f"{name} is set")
        super().check()

    def check_group(self, group: Group) -> None:
        if (key := _key(group)) < 0:
            raise Unreadable("the backend has no `uid`")
        has_run = group.sequence("nccl") > self._never_enqueued.get(key, 0) + 2 and self._transfers_at_capture is None
        if has_run and key not in self.read():
            raise Unreadable("it has recorded nothing")

    def group_of(self, key: int, groups: list[Group]) -> Group | None:
        return next((group for group in groups if _key(group) == key), None)

    def capture_begins(self, groups: list[Group]) -> None:
        self._transfers_at_capture = sum(group.transfer_count for group in groups)

    def capture_ends(self, groups: list[Group]) -> None:
        """Captured collectives are counted, but never enqueued. Captured transfers leave entries that never retire."""
        self._never_enqueued.update({_key(group): group.sequence("nccl") for group in groups})
        self._has_captured_transfers |= self._transfers_at_capture != sum(group.transfer_count for group in groups)
        self._transfers_at_capture = None

    def waits(self, groups: list[Group], matters: Callable[[threading.Thread | None], bool]) -> Iterator[ThreadWait]:
        if self._transfers_at_capture is not None:  # Asking for an event's state would spoil the capture.
            return
        for group in groups:
            if (key := _key(group)) >= 0:
                has_transfers = group.transfer_count and key in self.statuses
                waits = self._with_transfers(group, key, matters) if has_transfers else self._by_status(group, key)
                yield from (each for each in waits if matters(each.thread))

    def _by_status(self, group: Group, key: int) -> Iterator[ThreadWait]:
        (enqueued, completed), begun, use = self.statuses.get(key, (-1, -1)), group.sequence("nccl"), group.collectives
        if enqueued != completed:
            if not use.is_left_open(enqueued - max(0, completed)):
                yield group.wait(use, _NCCL_OPERATION, number=max(0, completed) + 1, spins="gpu")
        elif begun > max(enqueued, self._never_enqueued.get(key, 0)) and not self._has_returned(group, key, begun):
            # It is counted before NCCL makes its communicator and its connections, and enqueued after.
            yield group.wait(use, _NCCL_OPERATION, number=begun, spins="cpu")

    def _has_returned(self, group: Group, key: int, begun: int) -> bool:
        """That call blocks. If its thread is seen in two places, the collective was left out for another reason."""
        if (thread := group.collectives.thread) and not is_main_or_native(thread):
            return False
        before, self._places[key] = self._places.get(key), (begun, thread_frames.place_of_main_work())
        if before and before[0] == begun and before != self._places[key]:
            self._never_enqueued[key] = begun
        return self._never_enqueued.get(key) == begun

    def _with_transfers(
        self, group: Group, key: int, matters: Callable[[threading.Thread | None], bool]
    ) -> Iterator[ThreadWait]:
        """Transfers have their own numbers, write to the same status, and end in any order. Only entries tell."""
        uses = [use for use in (group.collectives, *group.transfers.copy().values()) if matters(use.thread)]
        enqueued, completed = status = self.statuses[key]
        state = status, group.sequence("nccl"), group.transfer_count
        if key in self._examined and self._examined[key][0] == state:
            yield from self._by_entries(group, self._examined[key][1], is_on_gpu=enqueued != completed)
            return

        def examine() -> None:
            if self._transfers_at_capture is None:
                self._examined[key] = state, _pending([entry for entry in self._entries() if entry["pg_id"] == key])

        if uses and not self._has_captured_transfers:
            self._call_that_may_block(examine)
        if enqueued != completed and (user := next((u for u in uses if u.thread and not u.is_left_open(1)), None)):
            yield replace(group.wait(group.collectives, _NCCL_OPERATION, spins="gpu"), thread=user.thread)

    def _by_entries(self, group: Group, pending: list[Entry], *, is_on_gpu: bool) -> Iterator[ThreadWait]:
        # With an even status, the call has yet to return, or is overtaken by a transfer that has ended.
        spins = "gpu" if is_on_gpu else "cpu"
        named = [_NCCL_TRANSFER.fullmatch(entry["profiling_name"]) for entry in pending if entry["is_p2p"]]
        for (operation, peer), count in Counter((found[1], int(found[2])) for found in named if found).items():
            if not (use := group.transfer(operation, peer)).is_left_open(count):
                yield group.wait(use, operation, spins=spins)
        numbers = {entry["collective_seq_id"] for entry in pending if not entry["is_p2p"]}
        if numbers and not group.collectives.is_left_open(len(numbers)):
            yield group.wait(group.collectives, _NCCL_OPERATION, number=min(numbers), spins=spins)


def _key(group: Group) -> int:
    return int(getattr(group.backend("nccl"), "uid", -1))


def _pending(entries: list[Entry]) -> list[Entry]:
    """A batch's single entries never retire. The entry of the whole batch, which has their number, does."""

    def number(entry: Entry) -> tuple[bool, int]:
        return entry["is_p2p"], entry["p2p_seq_id" if entry["is_p2p"] else "collective_seq_id"]

    ended = {number(entry) for entry in entries if entry["retired"] or entry["state"] == "completed"}
    return [entry for entry in entries if number(entry) not in ended]

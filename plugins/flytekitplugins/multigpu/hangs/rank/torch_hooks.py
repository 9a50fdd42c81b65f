"""Puts together what reaches into torch.distributed: for its time limits, and for each group's progress."""

from __future__ import annotations

import functools
import inspect
import re
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import wrapt

from ...system.thread_frames import frames_by_thread
from ..core.reports import Wait
from . import collectives, library_timeouts, torch_calls
from .flight_recorders import GlooRecorder, NcclRecorder
from .progress import Progress, ThreadWait
from .task_threads import TaskThreads, is_main_or_native
from .torch_groups import Group, Groups
from .torch_timeouts import TorchTimeouts, given_seconds, is_authors

_BLOCKING_CALL = re.compile(r"(all_|reduce|broadcast|gather|scatter|i?send|i?recv|batch_)\w*|\w*barrier|split_group")
_GRAPHS = {"torch.cuda.graphs": "CUDAGraph", "torch.accelerator.graphs": "Graph"}


def hooks(progress: Progress) -> dict[str, Callable[[ModuleType], None]]:
    def install(distributed: Any) -> None:
        if distributed.is_available():
            native = sys.modules["torch"]._C._distributed_c10d
            TorchHooks(progress, distributed.distributed_c10d, native).install(distributed)

    return {"torch.distributed": install, "accelerate.utils.dataclasses": library_timeouts.hook_accelerate}


@dataclass
class _Seen:
    """Of a group, at the last look."""

    sequence: int = 0
    calls_ended: int = 0
    is_confirmed: bool = False


class TorchHooks:
    """In a rank: tells which threads have moved in torch's groups, and what each waits for."""

    def __init__(self, progress: Progress, c10d: Any, native: Any) -> None:
        self._progress = progress
        self._c10d = c10d
        self.groups = Groups(c10d, progress.assignment.world_size)
        self._gloo, self.nccl = GlooRecorder(native), NcclRecorder(native, progress.calls_that_may_block.append)
        self._recorders: dict[str, GlooRecorder | NcclRecorder] = {"gloo": self._gloo, "nccl": self.nccl}
        self.timeouts = TorchTimeouts(progress, c10d, self.groups, self._recorders)
        self.calls = torch_calls.TorchCalls(progress, native, self.groups)
        self._seen: weakref.WeakKeyDictionary[Group, _Seen] = weakref.WeakKeyDictionary()
        self._begun = self._worlds = 0
        self._was_at_rest = False

    def install(self, distributed: Any) -> None:
        """In this order, so that torch keeps its timeouts if anything else fails."""
        self._hook_joining()
        self.calls.install()
        for module, name in _GRAPHS.items():
            hook = functools.partial(self._hook_captures, name)
            wrapt.register_post_import_hook(self._progress.optional("watch CUDA graphs", hook), module)
        self._progress.sources.append(self)
        collectives.counters.append(self._begun_by_group)
        self.timeouts.install(distributed)

    def _hook_joining(self) -> None:
        make_group = self._c10d._new_process_group_helper
        signature = inspect.signature(make_group)

        @functools.wraps(make_group)
        def make_watched_group(*args: Any, **kwargs: Any) -> Any:
            if self.groups.foreign or not self._progress.in_rank:
                return make_group(*args, **kwargs)
            call = signature.bind(*args, **kwargs)
            given, world = call.arguments, self.groups.world.default_pg
            operation = "init_process_group" if world is None else "new_group"
            timeout = given["timeout"] = self.timeouts.choose(given.get("timeout"), given["backend"], operation)
            allowance: dict[str, Any] = {"allowance": given_seconds(timeout)}
            allowance["is_authors"] = allowance["allowance"] > 0 and is_authors(timeout)
            if world is None:
                self._worlds += 1
                wait = Wait("join", operation, **allowance)
            else:
                # With a bound device the group is split off the world's communicator, which takes every rank.
                splits = getattr(world, "bound_device_id", None) is not None
                members = "" if splits else self.groups.pack(given.get("global_ranks_in_group") or [])
                wait = Wait("collective", operation, f"{given.get('group_name')} (being made)", members, **allowance)
            first_gloo_id = self._gloo.next_id()
            with self._progress.forming(wait) as traffic:
                native, *_ = made = make_group(*call.args, **call.kwargs)
            if native in self.groups.world.pg_names:
                self.timeouts.made(group := self.groups.add(native, traffic), timeout)
                if group.traffic is traffic:  # With a tag, torch may give a group that exists.
                    group.first_gloo_id = first_gloo_id
            return made

        self._c10d._new_process_group_helper = make_watched_group

    def _hook_captures(self, name: str, module: ModuleType) -> None:
        graph = getattr(module, name)
        begin, end = graph.capture_begin, graph.capture_end

        @functools.wraps(begin)
        def capture_begin(*args: Any, **kwargs: Any) -> Any:
            self.nccl.capture_begins(self.groups.current())
            try:
                return begin(*args, **kwargs)
            except BaseException:
                self.nccl.capture_ends(self.groups.current())
                raise

        @functools.wraps(end)
        def capture_end(*args: Any, **kwargs: Any) -> Any:
            try:
                return end(*args, **kwargs)
            finally:
                self.nccl.capture_ends(self.groups.current())

        graph.capture_begin, graph.capture_end = capture_begin, capture_end

    def count(self, task: TaskThreads) -> None:
        groups, shared_counts = self.groups.current(), self._progress.shared_counts
        for group in groups:
            self._count_native_calls(group, groups)
        shared_counts[1] = max(shared_counts[1], self._begun - shared_counts[0] - 1)
        # The recorders are read only at rest: reading takes no lock, and races with a group's first collective.
        is_at_rest = not any(thread in task for thread in self._progress.moved.copy())
        if is_at_rest:
            for recorder, own in self._by_recorder(groups):
                self.timeouts.unless_readable(own, functools.partial(self._count_ends, recorder, own))
        self._was_at_rest = is_at_rest

    def _count_native_calls(self, group: Group, groups: list[Group]) -> None:
        seen, calls_ended = self._seen.setdefault(group, _Seen()), group.calls_ended
        sequence = max(seen.sequence, sum(map(group.sequence, group.devices)))
        if sequence != seen.sequence and group.traffic.operations == seen.calls_ended:
            self._progress.moved.add(None)
            for other in groups:
                for use in (other.collectives, *other.transfers.copy().values()):
                    use.passed = True
            group.collectives.thread, group.collectives.unclaimed, group.collectives.timeout = None, 0, 0.0
        self._begun += sequence - seen.sequence
        seen.sequence, seen.calls_ended = sequence, calls_ended
        # Only after a few collectives can it show that the recorder is off.
        if group.is_read is None or (group.is_read and not seen.is_confirmed and group.entered() > 2):
            seen.is_confirmed = group.entered() > 2
            self.timeouts.check(group)

    def _count_ends(self, recorder: GlooRecorder | NcclRecorder, groups: list[Group]) -> None:
        """Operations that were begun long ago may still end one by one."""
        before, recorder.statuses = recorder.statuses, recorder.read()
        for key, status in recorder.statuses.items():
            if self._was_at_rest and status != before.get(key):
                group = recorder.group_of(key, groups)
                uses = [group.collectives] if group else []
                if group and recorder is self.nccl and group.transfers:
                    uses = [use for use in (*uses, *group.transfers.copy().values()) if use.thread]
                self._progress.moved.update([use.thread for use in uses] or [None])

    def _by_recorder(self, groups: list[Group]) -> Iterator[tuple[GlooRecorder | NcclRecorder, list[Group]]]:
        for name, recorder in self._recorders.items():
            if own := [group for group in groups if group.is_read and name in group.devices]:
                yield recorder, own

    def standing(self, matters: Callable[[threading.Thread | None], bool]) -> tuple[list[ThreadWait], dict[str, int]]:
        groups = self.groups.current()
        waits: list[ThreadWait] = []

        def ask(recorder: GlooRecorder | NcclRecorder, own: list[Group]) -> None:
            waits.extend(recorder.waits(own, matters))

        for recorder, own in self._by_recorder(groups):
            self.timeouts.unless_readable(own, functools.partial(ask, recorder, own))
        # Where some group is not read, the ranks that wait in it would seem to be missing from this call.
        if groups and all(group.is_read for group in groups):
            waits += (each for each in self._calls_in_flight(groups) if matters(each.thread))
        return waits, {group.label: group.entered() for group in groups}

    def _calls_in_flight(self, groups: list[Group]) -> Iterator[ThreadWait]:
        """Shows what no counter does, such as NCCL making a communicator for a first send."""
        threads = {thread.ident: thread for thread in threading.enumerate()}
        spins: Any = "cpu" if any("nccl" in group.devices for group in groups) else ""
        for ident, innermost in frames_by_thread().items():
            call = ""
            for frame, _ in traceback.walk_stack(innermost):
                if frame.f_globals is vars(self._c10d):
                    call = frame.f_code.co_name
                    if call in ("_object_to_tensor", "_tensor_to_object"):
                        call = ""
                        break
                elif frame.f_globals is not vars(torch_calls):
                    break
            if _BLOCKING_CALL.fullmatch(call):
                use = self.calls.last_use.get(ident)
                wait = Wait("call", call, spins=spins, **(use.group.allowance(use) if use else {}))
                yield ThreadWait(threads.get(ident), wait, use.group.traffic if use else None)

    def _begun_by_group(self) -> dict[str, int]:
        """Without the groups whose counts differ between ranks: by sends and receives, or by a side thread's pace."""
        counts = {}
        for group in self.groups.current():
            thread = group.collectives.thread
            is_own = not thread or is_main_or_native(thread) or thread is threading.current_thread()
            if not group.transfer_count and (is_own or group.is_world):
                (count,) = group.meetings.corrected({group.name: group.entered()}).values()
                # Names begin anew with each world.
                counts[group.name if self._worlds == 1 else f"{group.name} of world {self._worlds}"] = count
        return counts

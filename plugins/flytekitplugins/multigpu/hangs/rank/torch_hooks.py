"""The one place that reaches into torch.distributed: for its time limits, and for each group's progress."""

from __future__ import annotations

import functools
import inspect
import json
import os
import re
import sys
import traceback
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from datetime import timedelta
from types import ModuleType
from typing import Any

from ...settings.values import format_duration
from ...system.thread_frames import frames_by_thread
from ..core.rank_messages import BUFFER_VARIABLES, COLLECTIVE_CHOSEN_VARIABLE, OUT_OF_THE_WAY
from ..core.reports import WORLD, Wait, pack_ranks
from . import collectives, pace
from .progress import Progress

# Seconds that each passes to torch unasked. The outermost caller decides. Lightning passes torch's own constant.
_UNASKED = {"transformers": (1800,), "accelerate": (600, 1800), "deepspeed": (1800,)}
# For the other operations, ranks may rightly pass tensors of different shapes.
_SAME_SHAPE_EVERYWHERE = ("all_reduce", "broadcast")
_BLOCKING_WAIT_VARIABLES = ("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT")
_BLOCKING_CALL = re.compile(r"(all_|reduce|broadcast|gather|scatter|i?send|i?recv|batch_)\w*|\w*barrier|split_group")


def hooks(progress: Progress) -> dict[str, Callable[[ModuleType], None]]:
    def install(distributed: ModuleType) -> None:
        if distributed.is_available():
            TorchHooks(progress, distributed).install()

    return {"torch.distributed": install}


class TorchHooks:
    """In a rank: wraps torch.distributed, to set its timeouts and to tell what each group waits for."""

    def __init__(self, progress: Progress, distributed: Any) -> None:
        self._progress = progress
        self._distributed = distributed
        self._c10d = distributed.distributed_c10d
        self._native = sys.modules["torch"]._C._distributed_c10d
        self._foreign = False
        """Whether the code made a world of its own, whose ranks are not the job's."""
        self._allowances: dict[str, float] = {}
        self._transfers: Counter[str] = Counter()
        self._peers: weakref.WeakKeyDictionary[Any, tuple[str, Any, int | None]] = weakref.WeakKeyDictionary()
        self._meetings = collectives.Meetings()
        self._begun = self._settled = 0
        self._statuses: tuple[dict[str, Any], dict[str, Any]] | None = None
        self._gloo_waits: list[Wait] | None = None

    def install(self) -> None:
        self._hook_joining()
        self._progress.sources.append(self)
        collectives.counters.append(self._begun_by_group)
        self._progress.optional("count monitored barriers", self._hook_monitored_barrier)()
        self._progress.optional("set torch's time limits", self._hook_timeouts)()
        self._progress.optional("watch torch's sends and receives", self._hook_transfers)()

    def _hook_joining(self) -> None:
        make_group = self._c10d._new_process_group_helper
        signature = inspect.signature(make_group)

        @functools.wraps(make_group)
        def make_watched_group(*args: Any, **kwargs: Any) -> Any:
            if self._foreign or not self._progress.in_rank:
                return make_group(*args, **kwargs)
            given = signature.bind(*args, **kwargs).arguments
            self._allowances[given.get("group_name", "")] = self._allowance(given.get("timeout"))
            if not self._distributed.is_initialized():
                wait = Wait("join", "init_process_group")
            else:
                # With a bound device the group is split off the world's communicator, which takes every rank.
                splits = getattr(self._c10d._world.default_pg, "bound_device_id", None) is not None
                members = "" if splits else self._pack(given.get("global_ranks_in_group") or [])
                wait = Wait("collective", "new_group", f"{given.get('group_name')} (being made)", members)
                self._note_timeout(given.get("timeout"), "new_group")
            with self._progress.forming(wait):
                return make_group(*args, **kwargs)

        self._c10d._new_process_group_helper = make_watched_group

    def _hook_timeouts(self) -> None:
        initialise = self._c10d.init_process_group
        signature = inspect.signature(initialise)
        if not callable(self._c10d._get_default_timeout):
            raise TypeError("_get_default_timeout")

        @functools.wraps(initialise)
        def init_process_group(*args: Any, **kwargs: Any) -> Any:
            call = signature.bind(*args, **kwargs)
            given, assignment = call.arguments, self._progress.assignment
            if not self._distributed.is_initialized():
                self._foreign = given.get("rank", -1) not in (-1, assignment.rank)
                self._foreign |= given.get("world_size", -1) not in (-1, assignment.world_size)
            if self._is_unasked(given.get("timeout")):
                del given["timeout"]
            self._note_timeout(given.get("timeout"), "init_process_group")
            return initialise(*call.args, **call.kwargs)

        self._c10d._get_default_timeout = self._default_timeout
        self._c10d.init_process_group = self._distributed.init_process_group = init_process_group

    def _default_timeout(self, backend: object) -> timedelta:
        if self._foreign or not self._progress.in_rank:
            return timedelta(seconds=self._progress.unwatched_timeout)
        if self._is_recorded(backend):
            return timedelta(seconds=OUT_OF_THE_WAY)
        timeout = self._progress.unwatched_timeout
        self._progress.say(
            f"torch's flight recorder does not cover the backend {str(backend)!r} here, so torch's own limit "
            f"ends a hang there, after {format_duration(timeout)}, and slow_section cannot extend it.",
            warning=True,
        )
        return timedelta(seconds=timeout)

    def _is_recorded(self, backend: object) -> bool:
        names = str(backend).lower().replace("undefined", "gloo")
        wanted = [name for name in ("gloo", "nccl") if name in names]
        is_on = next((os.environ[name] for name in BUFFER_VARIABLES if name in os.environ), "") != "0"
        return bool(wanted) and is_on and all(map(self._recorder, wanted))

    def _allowance(self, timeout: object) -> float:
        """A timeout that the user chose outranks a `collective` limit that the user did not."""
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else 0.0
        return 0.0 if seconds == OUT_OF_THE_WAY or COLLECTIVE_CHOSEN_VARIABLE in os.environ else seconds

    def _is_unasked(self, timeout: object) -> bool:
        if not isinstance(timeout, timedelta):
            return False
        callers = [f.f_globals.get("__name__", "").partition(".")[0] for f, _ in traceback.walk_stack(sys._getframe(2))]
        if callers[0].startswith(("lightning", "pytorch_lightning")):
            return timeout is self._distributed.constants.default_pg_timeout
        outermost = None
        for caller in callers:
            if caller not in _UNASKED and caller != "functools":
                break
            outermost = _UNASKED.get(caller, outermost)
        return timeout.total_seconds() in (outermost or ())

    def _note_timeout(self, timeout: object, call: str) -> None:
        if isinstance(timeout, timedelta):
            seconds = timeout.total_seconds()
            if seconds < OUT_OF_THE_WAY and seconds != self._progress.unwatched_timeout:
                self._progress.say(
                    f"{call} was given a timeout of {format_duration(seconds)}. It stays in force beside the "
                    "task's limits, and slow_section cannot extend it."
                )

    def _hook_transfers(self) -> None:
        """The flight recorder leaves out Gloo's sends and receives."""
        progress, peers, shared_counts = self._progress, self._peers, self._progress.shared_counts
        original_wait = self._native.Work.wait

        def wait(self: Any, *args: Any, **kwargs: Any) -> Any:
            shared_counts[0] += 1
            if peers and (transfer := peers.pop(self, None)):
                with progress.waiting(describe(*transfer)):
                    return original_wait(self, *args, **kwargs)
            return original_wait(self, *args, **kwargs)

        pace.count_as_waiting(wait.__code__)

        def describe(operation: str, group: Any, peer: int | None) -> Wait:
            members = self._c10d._world.pg_group_ranks.get(group, {})
            ends = [rank for rank, place in members.items() if peer in (None, place)]
            allowance = self._allowances.get(self._c10d._world.pg_names.get(group), 0.0)
            return Wait("transfer", operation, members=self._pack(ends), allowance=allowance)

        def hook(name: str, operation: str) -> None:
            original = getattr(self._native.ProcessGroup, name)

            def transfer(group: Any, *args: Any, **kwargs: Any) -> Any:
                work = original(group, *args, **kwargs)
                if not self._foreign and group in self._c10d._world.pg_names:
                    self._transfers[self._c10d._world.pg_names[group]] += 1
                    if work is not None:  # NCCL gives none within a batch.
                        peers[work] = (operation, group, args[1] if name == operation and args[1:] else None)
                return work

            # pybind11 tells a subclass's override from its call to the base by the frame's name.
            transfer.__code__ = transfer.__code__.replace(co_name=name)
            setattr(self._native.ProcessGroup, name, transfer)

        for name, operation in (("send", "send"), ("recv", "recv"), ("recv_anysource", "recv")):
            hook(name, operation)
        self._native.Work.wait = wait

    def moves(self) -> int:
        begun = sum(self._sequence_number(group) for group, _ in self._groups())
        shared_counts = self._progress.shared_counts
        shared_counts[1] = max(shared_counts[1], begun - shared_counts[0] - 1)
        if begun != self._begun:
            # The recorders are read only at rest: reading takes no lock, and races with a group's first collective.
            self._settled += 1
            self._begun, self._statuses, self._gloo_waits = begun, None, None
        elif not self._foreign:
            statuses = (self._read("gloo").get("pg_status", {}), self._read("nccl").get("pg_status", {}))
            if self._statuses is not None and statuses != self._statuses:
                self._settled += 1
                self._gloo_waits = None
            self._statuses = statuses
        return self._settled

    def standing(self) -> tuple[list[Wait], dict[str, int]]:
        gloo, nccl = self._statuses or ({}, {})
        groups = list(self._groups())
        entered = {self._label(g, name): self._sequence_number(g) - self._transfers[name] for g, name in groups}
        if self._gloo_waits is None:
            self._gloo_waits = self._pending_on_gloo(groups) if any(map(_is_pending, gloo.values())) else []
        waits = list(self._gloo_waits)
        on_gpu = False
        for group, name in groups:
            if (uid := self._nccl_id(group)) is None:
                continue
            on_gpu = True
            if status := nccl.get(uid):
                label = self._label(group, name)
                entered[label] = int(status["last_enqueued_collective"])
                if _is_pending(status):
                    # Sends and receives share these counters, which then differ between ranks.
                    number = 0 if self._transfers[name] else max(0, int(status["last_completed_collective"])) + 1
                    waits.append(replace(self._wait_in(group, name, "a NCCL operation", number), spins="gpu"))
            elif self._sequence_number(group) == 1 and self._is_recorded_on_nccl(group):
                # A first collective is counted before its communicator is made, and recorded after.
                waits.append(replace(self._wait_in(group, name, "a NCCL operation", 1), spins="cpu"))
        # Where no counter moves, a busy loop of collectives would look like one long call.
        if groups and all(self._is_recorded(self._c10d._world.pg_map[group][0]) for group, _ in groups):
            allowance = max(self._allowances.get(name, 0.0) for _, name in groups)
            calls = filter(_BLOCKING_CALL.fullmatch, self._calls_in_flight())
            waits += [Wait("call", call, spins="cpu" if on_gpu else "", allowance=allowance) for call in calls]
        return waits, entered

    def _begun_by_group(self) -> dict[str, int]:
        """Sends and receives make a group's counts differ between its ranks."""
        counts = {name: self._sequence_number(group) for group, name in self._groups() if not self._transfers[name]}
        return self._meetings.corrected(counts)

    def _hook_monitored_barrier(self) -> None:
        """Its rank 0 counts a send and a receive for every other rank."""
        original = self._native.ProcessGroup.monitored_barrier

        def monitored_barrier(group: Any, *args: Any, **kwargs: Any) -> Any:
            self._meetings.enter(name := self._c10d._world.pg_names.get(group, ""))
            try:
                return original(group, *args, **kwargs)
            finally:
                self._meetings.leave(name, self._sequence_number(group))

        self._native.ProcessGroup.monitored_barrier = monitored_barrier

    def _is_recorded_on_nccl(self, group: Any) -> bool:
        """Not for a group that has Gloo too, whose one collective may have been Gloo's."""
        return str(self._c10d._world.pg_map[group][0]) == "nccl" and self._is_recorded("nccl")

    def _wait_in(self, group: Any, name: str, operation: str, number: int) -> Wait:
        label, allowance = self._label(group, name), self._allowances.get(name, 0.0)
        return Wait("collective", operation, label, self._members(group), number, allowance=allowance)

    def _pending_on_gloo(self, groups: list[tuple[Any, str]]) -> list[Wait]:
        """Gloo's collectives can end out of order, so only their entries show what is really pending. Slow."""
        by_name = {name: group for group, name in groups}
        waits: dict[str, Wait] = {}
        for entry in self._read("gloo", entries=True).get("entries", []):
            name = entry["process_group"][0]
            if not entry["retired"] and name in by_name and name not in waits:
                operation = entry["profiling_name"].removeprefix("gloo:")
                if operation in _SAME_SHAPE_EVERYWHERE and len(entry["input_sizes"]) == 1:
                    operation += f" of {entry['input_dtypes'][0]}{entry['input_sizes'][0]}"
                waits[name] = self._wait_in(by_name[name], name, operation, entry["collective_seq_id"])
        return list(waits.values())

    def _calls_in_flight(self) -> Iterator[str]:
        """Shows what no counter does: a monitored barrier, or NCCL making a communicator on first use."""
        for innermost in frames_by_thread().values():
            call = None
            for frame, _ in traceback.walk_stack(innermost):
                if frame.f_globals is vars(self._c10d):
                    call = frame.f_code.co_name
                    if call in ("_object_to_tensor", "_tensor_to_object"):
                        break
                elif frame.f_globals is not globals():
                    if call:
                        yield call
                    break

    def _groups(self) -> Iterator[tuple[Any, str]]:
        return iter(() if self._foreign else self._c10d._world.pg_names.copy().items())

    def _label(self, group: Any, name: str) -> str:
        if group is self._c10d._world.default_pg:
            return WORLD
        description = getattr(group, "group_desc", "undefined")
        return name if description == "undefined" else f"{name} ({description})"

    def _members(self, group: Any) -> str:
        return self._pack(list(self._c10d._world.pg_group_ranks.get(group, ())))

    def _pack(self, ranks: list[int]) -> str:
        return "" if len(ranks) == self._progress.assignment.world_size else pack_ranks(ranks)

    def _sequence_number(self, group: Any) -> int:
        try:
            return int(group._get_sequence_number_for_group())
        except RuntimeError:  # Not every backend has one.
            return 0

    def _nccl_id(self, group: Any) -> str | None:
        """The group's key in NCCL's recorder, which means nothing to another rank."""
        try:
            return str(group._get_backend(sys.modules["torch"].device("cuda")).uid)
        except (RuntimeError, AttributeError):
            return None

    def _recorder(self, backend: str) -> Any:
        # In this mode there may be no watchdog, which is what marks NCCL's collectives as complete.
        if backend == "nccl" and any(os.environ.get(name, "0") != "0" for name in _BLOCKING_WAIT_VARIABLES):
            return None
        return getattr(self._native, "_dump_nccl_trace_json" if backend == "nccl" else "_dump_fr_trace_json", None)

    def _read(self, backend: str, *, entries: bool = False) -> dict[str, Any]:
        """Without entries this touches no GPU."""
        dump = self._recorder(backend)
        return dict(json.loads(dump(includeCollectives=entries, onlyActive=False))) if dump else {}


def _is_pending(status: dict[str, str]) -> bool:
    return status["last_enqueued_collective"] != status["last_completed_collective"]

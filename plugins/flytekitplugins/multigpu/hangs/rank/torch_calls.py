"""Wraps the methods of torch's groups, to note which thread uses which group, and who asks for an operation's end."""

from __future__ import annotations

import re
import threading
import weakref
from collections.abc import Callable
from typing import Any

from ...system.compiling import never_compile
from . import pace
from .progress import Progress
from .torch_groups import Group, Groups, Use
from .torch_timeouts import given_seconds

_COLLECTIVE = re.compile(r"_?(all_?(gather|reduce|to_?all)|reduce|broadcast|gather|scatter|barrier)\w*")
_TRANSFERS = {"send": "send", "recv": "recv", "recv_anysource": "recv"}


class TorchCalls:
    """Native code, such as DistributedDataParallel's, passes these hooks by. Only the groups' counts show its calls."""

    def __init__(self, progress: Progress, native: Any, groups: Groups) -> None:
        self._progress = progress
        self._native = native
        self._groups = groups
        self._works: weakref.WeakKeyDictionary[Any, Use] = weakref.WeakKeyDictionary()
        self.last_use: dict[int, Use] = {}
        """By thread."""

    def install(self) -> None:
        for name in list(vars(self._native.ProcessGroup)):
            if name in _TRANSFERS or _COLLECTIVE.fullmatch(name):
                self._hook_operation(name)
        self._hook_monitored_barrier()
        self._hook_ends()

    def _begin(self, group: Group, use: Use) -> None:
        thread = use.thread = threading.current_thread()
        ident = threading.get_ident()
        self.last_use.get(ident, use).passed = True
        self.last_use[ident], use.passed, use.timeout = use, False, 0.0
        group.traffic.operations += 1
        self._progress.moved.add(thread)
        if thread is not self._progress.training_thread and not use.operation and group.is_world:
            self._progress.training_thread = thread

    def _hook_operation(self, name: str) -> None:
        original, transfer = getattr(self._native.ProcessGroup, name), _TRANSFERS.get(name)

        def operate(native: Any, *args: Any, **kwargs: Any) -> Any:
            if (group := self._groups.find(native)) is None:
                return original(native, *args, **kwargs)
            if transfer:
                use = group.transfer(transfer, args[1] if name == transfer and args[1:] else None)
                group.transfer_count += 1
            else:
                use = group.collectives
            self._begin(group, use)
            if name == "barrier":
                use.timeout = given_seconds(getattr(kwargs.get("opts"), "timeout", None))
            try:
                work = original(native, *args, **kwargs)
            finally:
                group.calls_ended += 1
            if work is None:  # NCCL gives none for a synchronous call, nor within a batch.
                use.unclaimed = 0
            else:
                use.unclaimed += 1
                self._works[work] = use
            return work

        _replace(self._native.ProcessGroup, name, operate)

    def _hook_monitored_barrier(self) -> None:
        """The recorder leaves it out. It takes two numbers, but its rank 0 counts two for every other rank."""
        original = self._native.ProcessGroup.monitored_barrier

        def monitored_barrier(native: Any, *args: Any, **kwargs: Any) -> Any:
            if (group := self._groups.find(native)) is None:
                return original(native, *args, **kwargs)
            self._begin(group, use := group.collectives)
            use.timeout, before = given_seconds(args[0] if args else kwargs.get("timeout")), group.sequence("gloo")
            group.meetings.enter(group.name)
            try:
                with self._progress.blocked_in(group.wait(use, "monitored_barrier")):
                    return original(native, *args, **kwargs)
            finally:
                group.surplus += group.sequence("gloo") - before - 2
                group.meetings.leave(group.name, group.entered())
                group.calls_ended += 1

        _replace(self._native.ProcessGroup, "monitored_barrier", monitored_barrier)

    def _hook_ends(self) -> None:
        progress, shared_counts = self._progress, self._progress.shared_counts
        original_wait, original_get_future = self._native.Work.wait, self._native.Work.get_future

        def wait(work: Any, *args: Any, **kwargs: Any) -> Any:
            shared_counts[0] += 1
            if (use := self._claim(work)) is None:
                return original_wait(work, *args, **kwargs)
            if args or kwargs:
                use.timeout = given_seconds(args[0] if args else kwargs.get("timeout"))
            if not use.operation or "gloo" not in use.group.devices:
                return original_wait(work, *args, **kwargs)
            # The recorder leaves out Gloo's sends and receives.
            with progress.blocked_in(use.group.wait(use, use.operation)):
                return original_wait(work, *args, **kwargs)

        def get_future(work: Any) -> Any:
            self._claim(work)
            return original_get_future(work)

        _replace(self._native.Work, "wait", wait)
        _replace(self._native.Work, "get_future", get_future)
        pace.count_as_waiting(wait.__code__)

    def _claim(self, work: Any) -> Use | None:
        if use := self._works.pop(work, None):
            use.thread, use.unclaimed = threading.current_thread(), 0
            self._progress.moved.add(use.thread)
        return use


def _replace(owner: type, name: str, hook: Callable[..., Any]) -> None:
    # pybind11 tells a subclass's override from its call to the base by the frame's name.
    hook.__code__ = hook.__code__.replace(co_name=name)
    never_compile(hook)
    setattr(owner, name, hook)

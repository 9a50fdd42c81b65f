"""Moves torch's own timeout out of the way, but only for a group whose progress can be read."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any

from ...settings.values import format_duration
from ..core.rank_messages import OUT_OF_THE_WAY
from . import library_timeouts
from .flight_recorders import GlooRecorder, NcclRecorder, Unreadable
from .progress import Progress
from .torch_groups import Group, Groups


class _Unset(timedelta):
    """This package's choice, where the code gave none."""


class TorchTimeouts:
    def __init__(
        self, progress: Progress, c10d: Any, groups: Groups, recorders: Mapping[str, GlooRecorder | NcclRecorder]
    ) -> None:
        self._progress = progress
        self._c10d = c10d
        self._groups = groups
        self._recorders = recorders

    def install(self, distributed: Any) -> None:
        initialise = self._c10d.init_process_group
        signature = inspect.signature(initialise)
        if not callable(self._c10d._get_default_timeout):
            raise TypeError("_get_default_timeout")

        @functools.wraps(initialise)
        def init_process_group(*args: Any, **kwargs: Any) -> Any:
            call = signature.bind(*args, **kwargs)
            given, assignment = call.arguments, self._progress.assignment
            if not distributed.is_initialized():
                self._groups.foreign = given.get("rank", -1) not in (-1, assignment.rank)
                self._groups.foreign |= given.get("world_size", -1) not in (-1, assignment.world_size)
            if library_timeouts.is_unasked(given.get("timeout")):
                del given["timeout"]
            return initialise(*call.args, **call.kwargs)

        self._c10d._get_default_timeout = self.default
        self._c10d.init_process_group = distributed.init_process_group = init_process_group

    def default(self, backend: object) -> timedelta:
        if not self._groups.foreign and self._progress.in_rank:
            try:
                for name in self._c10d.BackendConfig(backend).get_device_backend_map().values():
                    self._recorder(name).check()
                return _Unset(seconds=OUT_OF_THE_WAY)
            except Unreadable as why:
                self._warn(backend, why)
            except (ValueError, KeyError):  # torch is about to refuse this backend.
                pass
        return _Unset(seconds=self._progress.unwatched_timeout)

    def choose(self, timeout: object, backend: object, call: str) -> object:
        """The timeout for a group that is about to be made with `timeout`."""
        if library_timeouts.is_unasked(timeout):
            return self._c10d._get_default_timeout(backend)
        if 0 < (seconds := given_seconds(timeout)) < OUT_OF_THE_WAY:
            self._progress.say(
                f"{call} was given a timeout of {format_duration(seconds)}. It stays in force, and slow_section "
                "cannot extend it. For that group it replaces each shorter limit that the task itself has not set."
            )
        return timeout

    def made(self, group: Group, timeout: object) -> None:
        if isinstance(timeout, timedelta):
            group.made_with = timeout.total_seconds()
            if not is_authors(timeout):
                group.not_the_authors.add(group.made_with)
        group.asked_for = library_timeouts.withheld()
        self.check(group)

    def check(self, group: Group) -> None:
        """Reads the group's progress once."""

        def read() -> None:
            if not group.devices:
                raise Unreadable("it is written in Python")
            for name in group.devices:
                self._recorder(name).check()
                self._recorder(name).check_group(group)

        group.is_read = True
        self.unless_readable([group], read)

    def unless_readable(self, groups: list[Group], read: Callable[[], None]) -> None:
        """If `read` fails in any way, torch's own timeout comes back for these groups."""
        try:
            read()
        except Exception as error:
            for group in groups:
                self._give_back(group, error if isinstance(error, Unreadable) else repr(error))

    def _give_back(self, group: Group, why: object) -> None:
        group.is_read = False
        if group.exists and (group.timeout() or OUT_OF_THE_WAY) == OUT_OF_THE_WAY:
            timeout = group.made_with = self._progress.unwatched_timeout
            group.not_the_authors.add(timeout)
            for name in group.devices:
                backend = group.backend(name)
                with contextlib.suppress(AttributeError, RuntimeError):
                    (getattr(backend, "_set_default_timeout", None) or backend.set_timeout)(timedelta(seconds=timeout))
            if group.timeout() == timeout:
                self._warn(",".join(group.devices), why)
            else:
                self._progress.say(
                    f"Cannot read the progress of a group ({why}), nor lower torch's timeout for it. "
                    "Pass `timeout=` where it is made, or a hang in it may last until `total`.",
                    warning=True,
                )

    def _recorder(self, name: str) -> GlooRecorder | NcclRecorder:
        if name not in self._recorders:
            raise Unreadable(f"only Gloo and NCCL are read, not {name!r}")
        return self._recorders[name]

    def _warn(self, backend: object, why: object) -> None:
        timeout = format_duration(self._progress.unwatched_timeout)
        self._progress.say(
            f"torch's flight recorder does not cover the backend {str(backend)!r} here ({why}), so torch's own limit "
            f"ends a hang there, after {timeout}, and slow_section cannot extend it.",
            warning=True,
        )


def is_authors(timeout: object) -> bool:
    is_ours = isinstance(timeout, _Unset) or timeout == timedelta(seconds=OUT_OF_THE_WAY)  # As a mesh passes it on.
    return not is_ours and not library_timeouts.is_lightnings_endless_barrier(timeout)


def given_seconds(timeout: object) -> float:
    """Zero unless the code gave it."""
    if isinstance(timeout, timedelta) and not isinstance(timeout, _Unset):
        return max(0.0, timeout.total_seconds())
    return 0.0

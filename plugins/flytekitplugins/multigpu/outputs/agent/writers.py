"""Processes that ranks left running, and that may still be writing the task's outputs."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Sequence

import psutil

from ...protocol.failure import name_some
from ...settings.values import format_duration
from ...system.logs import log
from ..core.records import CollectorAwaits, take_stamps

# Below these it is a logger or a monitor, which would never end.
_BYTES_PER_SECOND = 4096
_SHARE_OF_A_CORE = 0.2


class StillWriting(Exception):
    pass


def wait(order: CollectorAwaits, paths: Sequence[str], on_look: Callable[[], None]) -> None:
    """Until they have ended, or have done no work for `quiet_timeout`. Raises StillWriting after `timeout`."""
    roots = []
    for pid in order.pids:
        with contextlib.suppress(psutil.Error):
            roots.append(psutil.Process(pid))
    if not _outlive(roots, 0.5):
        return
    log.info(f"Waiting for {_names(roots)}, which may still write to the task's outputs.")
    began, before = time.monotonic(), _work(roots, paths)
    while _outlive(roots, order.quiet_timeout):
        on_look()
        now = _work(roots, paths)
        (files, size, cpu), before = (new - old for new, old in zip(now, before, strict=True)), now
        writes = files > 0 or abs(size) >= _BYTES_PER_SECOND * order.quiet_timeout
        is_late = time.monotonic() - began >= order.timeout
        if writes and is_late:
            waited = format_duration(time.monotonic() - began)
            raise StillWriting(f"{_names(roots)} was still writing to them {waited} after every rank had returned")
        if is_late or not (writes or cpu >= _SHARE_OF_A_CORE * order.quiet_timeout):
            log.info(f"Ending {_names(roots)}, which adds nothing to the task's outputs but a log's trickle.")
            return


def _living(roots: Sequence[psutil.Process]) -> list[psutil.Process]:
    living = []
    for root in roots:
        with contextlib.suppress(psutil.Error):
            if root.is_running() and root.status() != psutil.STATUS_ZOMBIE:
                living.append(root)
    return living


def _outlive(roots: Sequence[psutil.Process], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while (living := _living(roots)) and time.monotonic() < deadline:
        time.sleep(0.02)
    return bool(living)


def _work(roots: Sequence[psutil.Process], paths: Sequence[str]) -> tuple[int, int, float]:
    """The number and size of the files, and the processes' CPU seconds."""
    sizes = [stamp.size for path in paths for stamp in take_stamps(path).values()]
    cpu = 0.0
    for root in _living(roots):
        with contextlib.suppress(psutil.Error):
            cpu += sum(sum(process.cpu_times()[:4]) for process in (root, *root.children(recursive=True)))
    return len(sizes), sum(sizes), cpu


def _names(roots: Sequence[psutil.Process]) -> str:
    names = []
    for root in _living(roots):
        with contextlib.suppress(psutil.Error):
            names.append(f"process {root.pid} ({root.name()})")
    return name_some(names, 3)

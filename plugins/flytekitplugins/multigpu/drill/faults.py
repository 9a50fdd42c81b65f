"""The faults. They are put in from outside, and only into processes that descend from an agent of the drill."""

from __future__ import annotations

import contextlib
import re
import signal
from typing import Literal

import psutil

FaultName = Literal["crash", "hang", "node-loss", "lead-loss", "shrink", "preempt", "suspend", "bad-node"]
SILENT_NODES = ("node-loss", "lead-loss", "shrink")
BAD_NODE_CHECK = f"{__name__}:bad_node"


def bad_node() -> None:
    raise RuntimeError("the drill has made this node bad")


def last_rank(agent: int) -> tuple[int, psutil.Process] | None:
    """A rank is known by the files that it holds open in its own directory. Its forks do too, and come after it."""
    ranks: dict[int, psutil.Process] = {}
    with contextlib.suppress(psutil.Error):
        for process in psutil.Process(agent).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                for file in process.open_files():
                    if found := re.search(r"/round-\d+/rank-(\d+)/", file.path):
                        ranks.setdefault(int(found[1]), process)
    return (max(ranks), ranks[max(ranks)]) if ranks else None


def freeze(agent: int) -> list[psutil.Process]:
    """A dead node closes no connection: it only falls silent."""
    root = psutil.Process(agent)
    send([root], signal.SIGSTOP)
    family = root.children(recursive=True)
    send(family, signal.SIGSTOP)
    return [*family, root]


def send(processes: list[psutil.Process], number: signal.Signals) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)

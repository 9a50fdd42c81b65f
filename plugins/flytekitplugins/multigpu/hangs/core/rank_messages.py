"""What a rank tells its agent about its progress, and the files through which the agent asks."""

from __future__ import annotations

import math
import signal
from dataclasses import dataclass, field

from ...protocol.wire import Message
from .reports import Wait

# A byte written to this named pipe asks for a RankStatus with stacks.
DOORBELL = "doorbell"
# This byte asks for CollectivesBegun instead.
COUNTS_WANTED = b"#"
# Holds the number of collectives, so that it can be read after a crash.
COUNTS_FILE = "counts"
# One file for each process that dumps its stacks on STACK_SIGNAL.
DUMPS = "dumps"
# One file for each process, which it touches when a call that it waits for is answered.
ANSWERS = "answers"
# Ignored by default, so it cannot kill a process that has no handler for it.
STACK_SIGNAL = signal.SIGURG
BEAT_VARIABLE = "_FLYTE_MULTIGPU_BEAT"
BUFFER_VARIABLES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
# As long as a library's limit can be: the c10d store counts milliseconds in 32 bits.
OUT_OF_THE_WAY = 20 * 86400


@dataclass(frozen=True)
class RankStatus(Message):
    moves: int = 0
    """Changes whenever one of the task's own collectives, sends or receives begins, ends or moves bytes."""
    returned: bool = False
    waits: tuple[Wait, ...] = ()
    runs_on: bool = False
    entered: dict[str, int] = field(default_factory=dict)
    stacks: str | None = None
    """In faulthandler's format."""
    waiting: bool | None = None
    """Whether it was waiting for its peers at this instant. None where that cannot be seen."""
    uses_cuda: bool = False
    callers: tuple[int, ...] = ()
    """The processes whose calls to remote services it waits for."""
    side_still: float = math.inf
    """As in RankState."""
    may_block: bool = False
    """The reporter is about to ask CUDA for the state of events. While that blocks, the waits still hold."""


@dataclass(frozen=True)
class ReporterStarted(Message):
    thread: int


@dataclass(frozen=True)
class GroupJoined(Message):
    """With the library's new threads and sockets, which are busy whether or not the rank works."""

    threads: tuple[int, ...]
    sockets: tuple[int, ...]


@dataclass(frozen=True)
class WatchNotice(Message):
    """For the pod's log, once."""

    text: str
    warning: bool = False


@dataclass(frozen=True)
class CollectivesBegun(Message):
    counts: dict[str, int]

"""Whether an exception is a rank's own failure, or one that a library or the user's code has passed on to it."""

from __future__ import annotations

import dis
import re
import traceback
from collections.abc import Iterator
from dataclasses import replace
from types import FrameType, TracebackType
from typing import Any

from ..hangs.core import library_timeouts
from ..protocol.failure import Failure, Provenance, name_ranks, shorten
from ..system import frames
from .errors import cause_of
from .raised import chain, class_names, read

_OTHERS = re.compile(
    r"(other|some|remote|different|least one|or more|\ba|\bone|\bany)[ _]?(rank|worker|process|node|replica)"
    r"|peer|elsewhere",
    re.IGNORECASE,
)
_NUMBERED = re.compile(r"\branks?(?:\(s\))?[ =:#(\[{]*(\d{1,6}(?:, ?\d{1,6})*)", re.IGNORECASE)
# Without one of these, "rank 2" may be a tensor's, and "a node" a graph's.
_TROUBLE = re.compile(r"fail|abort|stop|crash|raised|died|exit|exception|error|report|terminat|\bnan\b", re.IGNORECASE)
_MOST_BLAMED = 64
_MAX_NOTE_CHARACTERS = 600


def weigh(failure: Failure, outermost: BaseException) -> Failure:
    """`failure` is what the rank would report for the exception that has left the task."""
    error = cause_of(outermost)
    links = list(chain(error))
    if any(isinstance(link, RuntimeError) and library_timeouts.is_timeout(read(link).text) for link in links):
        return replace(failure, role="bystander", restartable=True, timed_out=True)
    if failure.role != "cause":
        return failure
    for link in links:
        if "CheckpointException" in class_names(link) and getattr(link, "failures", None):
            return _from_checkpoint(failure, link)

    raised = read(error)
    is_plain = isinstance(error, SystemExit) or _is_plain_raise(error)
    text = raised.first_line[:_MAX_NOTE_CHARACTERS] if is_plain and _TROUBLE.search(raised.first_line) else ""
    blames = _named_ranks(text)
    speaks_of_others = bool(blames or _OTHERS.search(f"{raised.name * is_plain} {text}"))
    provenance: Provenance = "unclear" if is_plain and len(links) == 1 else "own"
    if isinstance(error, SystemExit) and isinstance(error.code, int):
        provenance = "bare"
    held = next(_held_beside(error, links), None)
    if speaks_of_others:
        held = held or (links[-1] if links[1:] else None)
        provenance = "own" if held or failure.rank in blames else "told"
    elif held or error is not outermost or _was_raised_again(error, is_plain=is_plain):
        provenance = "kept"
    if held and is_plain:
        line = frames.users_frame(read(held).stack)
        note = f"Before that, it had caught {read(held)}" + (f", at {line}" if line else "")
        failure = failure.noting(shorten(note, _MAX_NOTE_CHARACTERS))
    return replace(failure, provenance=provenance, blames=blames)


def _from_checkpoint(failure: Failure, error: Any) -> Failure:
    """torch.distributed.checkpoint gathers what each rank met, and raises the lot on all of them."""
    met: dict[int, tuple[BaseException, traceback.StackSummary]] = error.failures
    # They are numbered within the group that saves.
    callers = (entry.tb_frame.f_locals.get("self") for entry in _entries(error))
    own = next((each.rank for each in callers if type(each).__name__ == "_DistWrapper" and each), failure.rank)
    is_own = own in met
    original, stack = met[own if own in met else min(met)]
    who = f"rank {failure.rank} on pod {failure.pod}"
    said = f"{who} raised {read(original)} (in torch.distributed.checkpoint)"
    if not is_own:
        said = f"{who} raised CheckpointException, because {name_ranks(met)} of the group met {read(original)}"
    line = frames.users_frame([frames.Frame(each.filename, each.lineno or 0, each.name) for each in reversed(stack)])
    return replace(
        failure,
        summary=said,
        location=str(line) if is_own and line else failure.location,
        symptom=f"{failure.symptom} {is_own} {type(original).__name__}",
        provenance="kept" if is_own else "told",
    )


def _entries(error: BaseException) -> list[TracebackType]:
    """Outermost first."""
    entries, entry = [], error.__traceback__
    while entry:
        entries.append(entry)
        entry = entry.tb_next
    return entries


def _ownership(frame: FrameType) -> int:
    return frames.ownership(frame.f_code.co_filename)


def _is_raise(frame: FrameType, offset: int) -> bool:
    return dis.opname[frame.f_code.co_code[offset]] == "RAISE_VARARGS"


def _is_plain_raise(error: BaseException) -> bool:
    """Somebody's code chose to stop. An operation that failed is no answer to another rank."""
    last = _entries(error)[-1:]
    return any(_ownership(entry.tb_frame) and _is_raise(entry.tb_frame, entry.tb_lasti) for entry in last)


def _was_raised_again(error: BaseException, *, is_plain: bool) -> bool:
    """A handler that logs and raises, further out, sees a passed-on error too. So a plain one needs more."""
    entries = [entry for entry in _entries(error) if _ownership(entry.tb_frame)]
    for entry in entries[-1:] if is_plain else entries:
        frame = entry.tb_frame
        is_twice = sum(other.tb_frame is frame for other in entries) > 1
        if _ownership(frame) == 2 and (
            is_twice or (frame.f_lasti != entry.tb_lasti and _is_raise(frame, frame.f_lasti))
        ):
            return True
    return False


def _held_beside(error: BaseException, links: list[BaseException]) -> Iterator[BaseException]:
    """Exceptions that this process raised, and that the user's code still has in a variable."""
    for entry in reversed(_entries(error)):
        if _ownership(entry.tb_frame) == 2:
            for value in list(entry.tb_frame.f_locals.values()):
                if issubclass(type(value), Exception) and value.__traceback__ and not any(value is e for e in links):
                    yield value


def _named_ranks(text: str) -> tuple[int, ...]:
    lists = _NUMBERED.findall(text)
    # In "[rank 0] stopping, because rank 1 failed", the first is only the speaker.
    return tuple(int(number) for number in lists[-1].split(","))[:_MOST_BLAMED] if lists else ()

"""What was raised, and where. Loaders and pools pass a worker's traceback on as text, which is read back here."""

from __future__ import annotations

import linecache
import re
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType

from ..system.frames import Frame

_HEADING = "Traceback (most recent call last):\n"
_FRAME = re.compile(r'^  File "(.*)", line (\d+), in (.*)$', re.MULTILINE)
_EXCEPTION = re.compile(r"^(?:[\w<>]+\.)*(\w+)(?:: |$)(.*)", re.MULTILINE | re.DOTALL)
# torch's ExceptionWrapper, and torch.multiprocessing.spawn.
_WRAPPER = re.compile(
    r"(?:Caught \w+ (?P<place>in .*)\.\nOriginal |-- Process \d+ terminated with the following error:\n)"
    + re.escape(_HEADING)
)
_IN_A_WORKER = "in a worker process"


@dataclass(frozen=True)
class Raised:
    name: str
    text: str
    stack: list[Frame]
    """Innermost first. A worker's frames come before the rank's."""
    place: str = ""
    """Such as "in a DataLoader worker". Empty for the rank itself."""

    @property
    def first_line(self) -> str:
        """With the next, if it only announces that."""
        first, _, rest = self.text.partition("\n")
        return " ".join([first, *rest.strip().splitlines()[:1]]) if first.endswith(":") else first

    @property
    def as_one_line(self) -> str:
        return " ".join(self.text.split())

    def __str__(self) -> str:
        return self.name + (self.first_line and f": {self.first_line}") + (self.place and f" ({self.place})")


def chain(error: BaseException | None, *, only_causes: bool = False) -> Iterator[BaseException]:
    """With `only_causes`, it ends where an exception was merely being handled when the next one came."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        if not _is_remote_traceback(error):
            yield error
        error = error.__cause__ or (None if only_causes else error.__context__)


def class_names(error: BaseException) -> set[str]:
    """Tells a library's exception without importing the library."""
    return {kind.__name__ for kind in type(error).__mro__}


def frames_of(error: BaseException) -> list[tuple[FrameType, int]]:
    """With the line of each, from the frame that raised it to the one that has caught it."""
    return list(traceback.walk_tb(error.__traceback__))[::-1]


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def read(error: BaseException) -> Raised:
    stack = [Frame(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in frames_of(error)]
    raised = Raised(type(error).__name__, _text_of(error), stack)
    if error.__cause__ is not None and _is_remote_traceback(error.__cause__):
        remote = [_with_its_file(frame, stack) for frame in _last_frames(_text_of(error.__cause__))]
        raised = Raised(raised.name, raised.text, remote + stack, _IN_A_WORKER)
    if wrapper := _WRAPPER.match(raised.text):
        # A wrapper's text can hold another, and the innermost comes last.
        last = raised.text.rpartition(_HEADING)[2]
        if original := _EXCEPTION.search(last):
            place = re.sub(r"DataLoader worker process \d+", "a DataLoader worker", wrapper["place"] or _IN_A_WORKER)
            return Raised(original[1], original[2].strip(), _last_frames(last) + raised.stack, place)
    return raised


def _text_of(error: BaseException) -> str:
    try:
        # click leaves the option's name out of `str`.
        return str(error.format_message() if hasattr(error, "format_message") else error).strip()
    except Exception:
        return "(its message cannot be printed)"


def _is_remote_traceback(error: BaseException) -> bool:
    """multiprocessing, concurrent.futures and joblib each have such a class."""
    return type(error).__name__.lstrip("_") == "RemoteTraceback"


def _with_its_file(frame: Frame, callers: list[Frame]) -> Frame:
    """cloudpickle drops the file's name from a script's functions. That script is among the callers."""
    if frame.file != "<dynamic-code>":
        return frame
    definition = f"def {frame.function}("
    files = (each.file for each in callers if definition in "".join(linecache.getlines(each.file)[: frame.line]))
    return frame._replace(file=next(files, frame.file))


def _last_frames(trace: str) -> list[Frame]:
    found = _FRAME.findall(trace.rpartition(_HEADING)[2])
    return [Frame(file, int(line), function) for file, line, function in reversed(found)]

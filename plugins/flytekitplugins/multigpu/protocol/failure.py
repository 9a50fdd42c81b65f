"""Why a round or a job failed, in the shape that becomes Flyte's `error.pb`."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

from ..redaction import current_redactor

MAX_DETAIL_CHARACTERS = 48_000
MAX_SUMMARY_CHARACTERS = 1_000

Role = Literal["bystander", "suspect", "cause"]
ROLES: tuple[Role, ...] = ("bystander", "suspect", "cause")
# "told": it speaks of another rank's failure. "bare": an exit that says nothing. "unclear": a plain `raise`, which may
# answer another rank. "own": nothing suggests that. "kept": it was caught, and came out only later.
Provenance = Literal["", "told", "bare", "unclear", "own", "kept"]


@dataclass(frozen=True)
class Failure:
    """Its text is redacted, from the process that makes it onwards."""

    code: str
    summary: str
    """One sentence: the cause, the rank and the pod."""
    remedy: str = ""
    location: str = ""
    """The line of the user's source."""
    detail: str = ""
    recoverable: bool = True
    origin: Literal["user", "system"] = "user"
    restartable: bool = False
    """Whether a restart in place can help."""
    role: Role = "cause"
    """A bystander failed because a peer went away; a suspect may have. Either yields to a cause that turns up."""
    rank: int | None = None
    pod: str = ""
    notes: tuple[str, ...] = ()
    symptom: str = ""
    """Equal for failures of one code and place that are the same fault: a signal, or a digest of an exception."""
    charged: bool = True
    """Whether the restart counts against `max_restarts`. Whoever clears it must bound the repeats."""
    hardware_suspected: bool = False
    """A device's error, or a crash that was no plain kill or exit."""
    provenance: Provenance = ""
    """Whether an exception is the rank's own, or one that was passed on to it. Empty for other failures."""
    blames: tuple[int, ...] = ()
    """The ranks that its message names."""
    timed_out: bool = False
    """Whether a library's own timeout ended the rank's wait for its peers."""
    killed_for_memory: bool = False
    """Whether the kernel has counted such a kill in the pod."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "summary", shorten(self.summary, MAX_SUMMARY_CHARACTERS))
        object.__setattr__(self, "location", shorten(self.location, MAX_SUMMARY_CHARACTERS))
        object.__setattr__(self, "detail", shorten(self.detail, MAX_DETAIL_CHARACTERS))
        hide = current_redactor().hide
        object.__setattr__(self, "remedy", hide(self.remedy))
        object.__setattr__(self, "notes", tuple(map(hide, self.notes)))

    def noting(self, *notes: str) -> Failure:
        return replace(self, notes=(*self.notes, *notes))

    def with_output_tail(self, output: str) -> Failure:
        return replace(self, detail=f"{self.detail}\n\nIts last output:\n{output}".strip()) if output else self

    def headline(self) -> str:
        lines = [self.summary, self.location and f"  at {self.location}", self.remedy and f"What to do: {self.remedy}"]
        return "\n".join(filter(None, [*lines, *self.notes]))

    def text(self) -> str:
        whole = f"{self.headline()}\n\n{self.detail}".rstrip()
        # File names can hold lone surrogates, which protobuf refuses.
        return whole.encode(errors="backslashreplace").decode()


class Failed(Exception):
    """Carries a Failure up to where it is reported."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.summary)
        self.failure = failure


def setup_error(summary: str, remedy: str = "", *, detail: str = "", recoverable: bool = False) -> Failure:
    """The image, the cluster or a setting is not as the task needs it."""
    origin: Literal["user", "system"] = "system" if recoverable else "user"
    return Failure("SetupError", summary, remedy, detail=detail, recoverable=recoverable, origin=origin)


def shorten(text: str, limit: int) -> str:
    """To `limit` bytes of UTF-8, with both ends kept: a trace has the caller and the error.

    Redacted, since half a secret is harder to find later.
    """
    if not text:
        return text
    hide = current_redactor().hide
    if len(text) <= limit and len(_utf8(text)) <= limit:
        return hide(text)
    kept = limit // 2 - 20
    head = len(_utf8(text[:kept])[:kept].decode(errors="ignore"))
    tail = len(_utf8(text[-kept:])[-kept:].decode(errors="ignore"))
    return f"{hide(text, 0, head)} [{len(text) - head - tail} characters cut] {hide(text, len(text) - tail)}"


def _utf8(text: str) -> bytes:
    return text.encode(errors="replace")


def name_ranks(ranks: Iterable[int], most: int = 8) -> str:
    """Like "rank 3" or "ranks 0-2, 5", and short however many there are."""
    ordered = sorted(set(ranks))
    runs: list[list[int]] = []
    for rank in ordered:
        if runs and runs[-1][-1] == rank - 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    shown = ", ".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs[:most])
    rest = sum(map(len, runs[most:]))
    return f"{'rank' if len(ordered) == 1 else 'ranks'} {shown}" + (f" and {rest} more" if rest else "")


def name_some(names: Iterable[str], most: int = 5) -> str:
    listed = list(names)
    return ", ".join(listed[:most]) + (f" and {len(listed) - most} more" if len(listed) > most else "")

"""The report as it is stored. Fields may be added within a VERSION, and none may change its meaning."""

from __future__ import annotations

import collections
import functools
import json
from dataclasses import dataclass, field, is_dataclass
from typing import Annotated, Literal

from ...health.core.messages import Status
from ...protocol import wire
from ...protocol.failure import Failure, shorten
from ...redaction import current_redactor

VERSION = 1
FILE_NAME = "multigpu-report.json"
RUNNING_FILE_NAME = "multigpu-report-so-far.json"
MAX_TEXT_CHARACTERS = 1_000
# Readers go by these fields, and none holds text of the task's.
_NEVER_REDACTED = {"kind", "outcome", "status", "fate", "origin", "release", "code"}

Time = Annotated[float, "Seconds after the report's `started`, on the clock of the lead of the time."]
EventKind = Literal[
    "pod_joined",
    "pod_ready",
    "pod_left_out",
    "pod_preempted",
    "pod_lost",
    "lead_changed",
    "check_failed",
    "round_started",
    "round_running",
    "checkpoint_saved",
    "checkpoint_resumed",
    "fault",
    "world_grows",
    "would_have_killed",
    "straggler",
    "warning",
    "verdict",
]


class BadReport(ValueError):
    """The message says why the text is no report that this release can read."""


@dataclass
class Event:
    """One thing that happened."""

    time: Time
    kind: EventKind
    text: str
    pod: str = ""
    round: int | None = None
    rank: int | None = None
    code: Annotated[str, "An error's code, or a check's name."] = ""
    step: Annotated[int | None, "A checkpoint's step."] = None


@dataclass
class Stack:
    """One stack that several ranks may share."""

    ranks: tuple[int, ...]
    text: str
    child: Annotated[str, "The kind of child process that it belongs to. Empty for the ranks' own."] = ""


@dataclass
class Cause:
    """A diagnosis, as in Flyte's error."""

    code: str
    summary: str
    remedy: str = ""
    location: Annotated[str, "The line of the task's source."] = ""
    notes: tuple[str, ...] = ()
    detail: str = ""
    recoverable: bool = True
    origin: Literal["user", "system"] = "user"
    pod: str = ""
    rank: int | None = None
    culprits: Annotated[tuple[int, ...], "The ranks that are to blame."] = ()
    waiters: Annotated[tuple[int, ...], "The ranks that were waiting for them."] = ()
    stacks: tuple[Stack, ...] = ()
    last_output: Annotated[str, "The last lines that `rank` printed."] = ""

    @classmethod
    def of(cls, failure: Failure) -> Cause:
        blamed = () if failure.rank is None or failure.role == "bystander" else (failure.rank,)
        return cls(
            failure.code,
            failure.summary,
            failure.remedy,
            failure.location,
            tuple(shorten(note, MAX_TEXT_CHARACTERS) for note in failure.notes[:40]),
            failure.detail,
            failure.recoverable,
            failure.origin,
            failure.pod,
            failure.rank,
            blamed,
        )


@dataclass(frozen=True)
class Check:
    """The worst result that a health check has had in a pod."""

    name: str
    status: Status
    reason: Annotated[str, "Given for `warn` and `fail`."] = ""


@dataclass
class Phase:
    """A part of a pod's start-up. It lasts until the next one."""

    name: str
    began: Time


@dataclass
class PodRun:
    """One run of a pod's container."""

    index: Annotated[int, "The pod's number in the job. An MPIJob's launcher has -1."]
    name: str
    node: str
    joined: Time
    left: Time | None = None
    fate: Literal["stayed", "left_out", "preempted", "lost"] = "stayed"
    slots: Annotated[int, "How many ranks it can host."] = 0
    gpus: Annotated[tuple[str, ...], "UUIDs, as the check gpu-present saw them."] = ()
    phases: tuple[Phase, ...] = ()
    checks: tuple[Check, ...] = ()
    incarnation: Annotated[str, "Tells this run of the container from the next."] = ""


@dataclass
class Straggler:
    """A rank that its peers keep waiting for."""

    rank: int
    pod: str
    slowdown: Annotated[float, "Its time outside waits, over that of the median peer."]
    peers_wait: Annotated[float, "How much more of its time the median peer waits, as a share of all its time."]


@dataclass
class Round:
    """One run of the ranks."""

    number: int
    began: Time
    world_size: int
    gpus: int
    pods: Annotated[tuple[int, ...], "Positions in the report's `pods`, in the order of their ranks."]
    running: Annotated[Time | None, "When every rank had joined its group."] = None
    ended: Annotated[Time | None, "When the ranks had finished, or were told to stop."] = None
    cause: Annotated[Cause | None, "Why it failed."] = None
    finished: Annotated[tuple[int, ...], "The ranks that had returned when it failed."] = ()
    seconds_to_detect: Annotated[float | None, "From the fault's first sign to `ended`."] = None
    seconds_to_recover: Annotated[float | None, "From `ended` to the next round's `running`, or its `began`."] = None
    resumed: Annotated[bool, "Whether a rank was given a checkpoint."] = False
    resumed_step: int | None = None
    checkpoints: Annotated[int, "How many were completed."] = 0
    last_checkpoint: Time | None = None
    last_checkpoint_step: int | None = None
    checkpoint_age: Annotated[float | None, "Seconds from the attempt's newest checkpoint to `ended`."] = None
    stragglers: tuple[Straggler, ...] = ()
    would_have_killed: Annotated[Cause | None, "The last hang that `report_only` left alone."] = None
    grew: Annotated[bool, "Whether it was stopped to let more pods in. It then has no cause."] = False
    paused: Annotated[float, "Seconds between it and the next round in which the job had no pods."] = 0.0


@dataclass
class Usage:
    """Seconds, times the number of GPUs or ranks."""

    useful: Annotated[float, "In work that finished, or that a checkpoint kept."] = 0.0
    lost: Annotated[float, "In work that a fault undid, and in restarts."] = 0.0
    held: Annotated[float, "In all, with start-up and spares."] = 0.0


@dataclass(frozen=True)
class Dropped:
    """The sums of the old rounds and runs of pods that are no longer listed."""

    rounds: int = 0
    faults: Annotated[dict[str, int], "How many of those rounds ended with each code."] = field(default_factory=dict)
    gpu_seconds: Usage = field(default_factory=Usage)
    rank_seconds: Usage = field(default_factory=Usage)


@dataclass(frozen=True)
class Report:
    """What happened in one attempt of a Flyte task."""

    version: int
    release: Annotated[str, "Of flytekitplugins-multigpu."]
    task: str
    execution: str
    started: Annotated[float, "When the agent that began this report started, in seconds since 1970."]
    seconds: float
    outcome: Literal["running", "succeeded", "failed"]
    verdict: Annotated[Cause | None, "Why the attempt failed."] = None
    complete: Annotated[bool, "False if the lead was lost, and its last records with it."] = True
    report_only: bool = False
    limits: Annotated[dict[str, float], "The time limits in force, in seconds. Those that are off are absent."] = field(
        default_factory=dict
    )
    gpu_seconds: Usage = field(default_factory=Usage)
    rank_seconds: Usage = field(default_factory=Usage)
    pods: tuple[PodRun, ...] = ()
    rounds: tuple[Round, ...] = ()
    events: tuple[Event, ...] = ()
    events_dropped: int = 0
    dropped: Dropped = field(default_factory=Dropped)
    term: Annotated[int, "0 under the attempt's first lead, and higher after each takeover or resumption."] = 0

    @property
    def restarts(self) -> int:
        return max(0, self.dropped.rounds + len(self.rounds) - 1)

    @property
    def faults(self) -> collections.Counter[str]:
        """How many rounds ended with each code."""
        listed = collections.Counter(round.cause.code for round in self.rounds if round.cause)
        return collections.Counter(self.dropped.faults) + listed

    def assignments(self, round: Round) -> list[tuple[PodRun, range]]:
        assignments, first = [], 0
        for pod in (self.pods[position] for position in round.pods):
            assignments.append((pod, range(first, first + pod.slots)))
            first += pod.slots
        return assignments


def dump(value: object, *, ensure_ascii: bool = False) -> str:
    """Redacted. The deck and the text are made from what this stores."""
    hide = functools.cache(current_redactor().hide)

    def redacted(item: object) -> object:
        if isinstance(item, str):
            return hide(item)
        if isinstance(item, tuple | list):
            return list(map(redacted, item))
        if isinstance(item, dict) or is_dataclass(item):
            fields = item if isinstance(item, dict) else vars(item)
            return {name: each if name in _NEVER_REDACTED else redacted(each) for name, each in fields.items()}
        return item

    # A file name can hold lone surrogates, and JSON escapes them as Python does.
    text = json.dumps(redacted(value), separators=(",", ":"), ensure_ascii=ensure_ascii)
    return text.encode(errors="backslashreplace").decode()


def load(data: bytes) -> Report:
    """Raises BadReport."""
    try:
        document = json.loads(data)
        version = document["version"]
    except (ValueError, TypeError, KeyError, RecursionError):
        raise BadReport("it is not a report's JSON") from None
    if version != VERSION:
        raise BadReport(f"it has version {version!r}, and this release reads {VERSION}. Upgrade the package")
    try:
        report = wire.convert(Report, document)
    except wire.BadMessage:
        raise BadReport("it does not follow the report's schema") from None
    if not all(0 <= position < len(report.pods) for round in report.rounds for position in round.pods):
        raise BadReport("a round names a pod that it does not list")
    return report

"""The lead's decision, from all pods' findings, whether a round may keep the files that it found. No I/O."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace

from ...protocol.actions import Action, Send
from ...protocol.failure import Failure
from ...protocol.messages import Progressed, Resumed
from ...protocol.wire import Message
from .messages import Findings, InspectLeftovers, Mix, Refusal, RoundResumes, SetAside, Use

CODE = "LeftoverFiles"
MOST_FREE_RESTARTS = 6
# Each refusal takes only what was refused. After this many in a row, all goes that was written since.
_SINGLE_REFUSALS = 3
# A round that has run twice as long as any before it, and this much more, would have loaded its checkpoint by now.
_LOADING_MARGIN = 60.0
_WHEN_RETURNED, _WHEN_FINISHED = 1, 3
_REMEDY = (
    "write such files under `current_context().working_directory`, which is new in each round, or set "
    "`max_restarts=0` and `retries`, so that each try has a new pod."
)


def is_explained(mix: Mix, uses: Sequence[Use]) -> bool:
    """Whether the round took up something that can record how far the old content had got."""
    for use in uses:
        is_newer = use.written > mix.begun
        if use.is_cache:
            if is_newer and not mix.repeats and (use.continued or not mix.alike):
                return True
        elif use.continued or is_newer or not mix.alike:
            return True
    return False


def decisive(uses: Iterable[Use]) -> tuple[Use, ...]:
    """The newest of each kind, which explain whatever the others do."""
    newest = {(use.is_cache, use.continued): use for use in sorted(uses, key=lambda use: use.written)}
    return tuple(newest.values())


@dataclass
class _Round:
    number: int
    began: float
    had_checkpoint: bool
    findings: dict[int, Findings] = field(default_factory=dict)
    resumed: bool = False
    checkpointed: bool = False
    told_resumes: bool = False
    asked: int = 0
    is_over: bool = False
    """Whether the task's code has run to its end."""
    suspects: tuple[tuple[Findings, Mix], ...] = ()
    stale: bool = False
    """Whether `suspects` must be worked out again."""


class Review:
    def __init__(self, *, has_checkpoint: bool = False) -> None:
        self._round = _Round(-1, 0.0, had_checkpoint=False)
        self._has_checkpoint = has_checkpoint
        self._longest_round = 0.0
        self._free_restarts = 0

    def round_started(self, now: float, number: int) -> None:
        self._round = _Round(number, now, self._has_checkpoint)

    def handle(self, index: int, message: Message) -> list[Action]:
        round = self._round
        if isinstance(message, Resumed):
            self._has_checkpoint = round.resumed = True
        elif isinstance(message, Progressed):
            self._has_checkpoint = round.checkpointed = True
        elif isinstance(message, Findings) and message.round == round.number:
            round.findings[index], round.stale = message, True
            round.resumed |= any(use.continued and not use.is_cache for use in message.uses)
        if not round.resumed or round.told_resumes:
            return []
        round.told_resumes = True
        return [Send(each, RoundResumes(round.number)) for each in round.findings]

    def objection(self, now: float) -> Failure | None:
        """Why the running round should be stopped: it mixes its work with the last one's, and will not resume."""
        suspects = self._suspects()
        return _mixed(*suspects[0]) if suspects and self._will_not_resume(now) else None

    def clear(self, present: Collection[int], *, is_final: bool) -> tuple[bool, list[Action]]:
        """Whether the round may go on, once every rank has returned and again when all have finished."""
        round = self._round
        pods = {index: findings for index, findings in round.findings.items() if index in present}
        if round.resumed or not pods:
            return True, []
        if any(findings.answers < round.asked for findings in pods.values()):
            return False, []
        first = _WHEN_FINISHED if is_final else _WHEN_RETURNED
        round.is_over = round.asked >= first and bool(self._suspects())
        if round.asked < first:
            request = InspectLeftovers(round.number, first)
        elif round.is_over:
            return False, []  # `objection` ends the round.
        elif round.asked == _WHEN_RETURNED and any(findings.has_superseded for findings in pods.values()):
            request = InspectLeftovers(round.number, first + 1, drop_superseded=True)
        else:
            return True, []
        round.asked = request.number
        return False, [Send(index, request) for index in pods]

    def round_failed(self, now: float, failure: Failure) -> tuple[Failure, list[Action]]:
        """Called when the ranks are gone and the pods have said all. Returns the failure that counts."""
        if failure.code == CODE and not failure.restartable:
            return failure, []
        round = self._round
        pods = round.findings.values()
        refusal = next(((pod, each) for pod in pods for each in pod.refusals if each.rank == failure.rank), None)
        suspects = self._suspects()
        is_crash = failure.restartable and failure.code != CODE
        if is_crash and not (self._will_not_resume(now) or any(mix.repeats for _, mix in suspects)):
            suspects = ()  # It may have ended before it could load its checkpoint.
        self._longest_round = max(self._longest_round, now - round.began if round.number >= 0 else 0.0)
        self._round = _Round(-1, now, self._has_checkpoint)

        if refusal:
            failure = _refused(*refusal, failure)
        elif suspects and not is_crash:
            failure = _mixed(*suspects[0], None if failure.code == CODE else failure)
        if not (refusal or suspects or failure.code == CODE):
            self._free_restarts = 0
            return failure, []
        culprits: list[Mix | Refusal] = [each for _, each in suspects]
        for culprit in [*culprits, *([refusal[1]] if refusal else [])]:
            if not culprit.is_movable:
                reason = f"{culprit.path} was there before the job began, and cannot be put back as it was."
                return (_final(failure, reason) if failure.code == CODE else failure), []
        self._free_restarts = self._free_restarts + 1 if failure.code == CODE else 0
        if self._free_restarts > MOST_FREE_RESTARTS:
            return _final(failure, f"Files have been set aside {MOST_FREE_RESTARTS} times in a row."), []

        since = min((mix.begun for _, mix in suspects), default=None)
        if refusal and self._free_restarts > _SINGLE_REFUSALS and not round.resumed:
            since = 0.0
        # The next round will resume from this one's checkpoint, and then needs what this one wrote before it.
        saved = (round.checkpointed and not round.had_checkpoint) or any(pod.has_unmovable for pod in pods)
        keep_new = not refusal and (is_crash or (saved and self._free_restarts == 1))
        order = SetAside(round.number, since, keep_new)
        return failure, [Send(index, order) for index in round.findings]

    def _suspects(self) -> tuple[tuple[Findings, Mix], ...]:
        round = self._round
        if round.stale:
            uses = decisive(use for pod in round.findings.values() for use in pod.uses)
            mixes = ((pod, mix) for pod in round.findings.values() for mix in pod.mixes)
            round.suspects = tuple((pod, mix) for pod, mix in mixes if not is_explained(mix, uses))
            round.stale = False
        return () if round.resumed else round.suspects

    def _will_not_resume(self, now: float) -> bool:
        """Code may well open its log before it loads its checkpoint, so a mix alone shows nothing."""
        round = self._round
        pods = round.findings.values()
        if round.is_over or round.checkpointed or now - round.began > 2 * self._longest_round + _LOADING_MARGIN:
            return True
        if round.had_checkpoint:
            return False
        return not any(pod.has_untouched for pod in pods) or any(mix.redone for _, mix in round.suspects)


def _mixed(pod: Findings, mix: Mix, cause: Failure | None = None) -> Failure:
    summary = f"pod {pod.pod} started from the top, and mixed its work with {mix.path} of an earlier round."
    return _restart(pod, summary, cause)


def _refused(pod: Findings, refusal: Refusal, cause: Failure) -> Failure:
    summary = f"rank {refusal.rank} on pod {pod.pod} failed over {refusal.path}, left by an earlier round."
    return _restart(pod, summary, cause)


def _restart(pod: Findings, summary: str, cause: Failure | None) -> Failure:
    failure = Failure(CODE, summary, _REMEDY, restartable=True, charged=False, pod=pod.pod)
    if cause is None:
        return failure
    failure = replace(failure, location=cause.location, detail=cause.detail, rank=cause.rank)
    return failure.noting(f"It showed as {cause.code}: {cause.summary}")


def _final(failure: Failure, reason: str) -> Failure:
    return replace(failure, restartable=False).noting(f"Not restarted in place. {reason}")

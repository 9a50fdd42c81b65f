"""A finding, put into words that stay short however many ranks there are."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from ...protocol import diagnoses
from ...protocol.failure import Failure, name_ranks, name_some
from ...protocol.messages import PodAssignment
from ...settings.platform import Settings
from ...settings.values import format_duration
from .analysis import HangFinding
from .reports import WORLD, RankState, StackGroup, Wait, unpack_ranks
from .side_failures import SideFailure

_MOST_IN_ERROR = 8
_MOST_IN_OVERVIEW = 200
_DECLARE = "If the wait is intended, put it in `with slow_section(name, timeout=...)`"
_CONDITIONS = {
    "starting": "is still starting",
    "returned": "has returned from the task, and has yet to exit",
    "finished": "has returned from the task",
    "silent": "is in native code that holds the GIL",
    "stopped": "is stopped by SIGSTOP or a debugger",
}


def longest_stall(settings: Settings, *, restartable: bool = False) -> float:
    """How long one round can stall before it is stopped. With `restartable`, in a way that a restart follows."""
    timeouts = settings.timeouts
    if settings.report_only:
        return math.inf
    if settings.job.launcher == "single":
        return timeouts.idle
    return max(timeouts.idle, timeouts.hang, *(() if restartable else (timeouts.collective, timeouts.startup)))


def worst_case(settings: Settings) -> str:
    """How long hangs can hold the GPUs in one attempt. A round that ends at `collective` is the last."""
    earlier_rounds = settings.max_restarts and settings.max_restarts * longest_stall(settings, restartable=True)
    seconds = min(earlier_rounds + longest_stall(settings), settings.timeouts.total)
    if seconds == math.inf:
        return "With these settings, some hangs are reported but never ended."
    aside = "slow sections and timeouts in the code aside"
    scope = "over all restarts" if settings.max_restarts_is_total else "between checkpoints"
    return f"Worst case {scope}: {format_duration(seconds)} spent hanging, {aside}."


class Scene:
    """Every rank's state and stack at one moment."""

    def __init__(
        self,
        assignments: Sequence[PodAssignment],
        states: Sequence[RankState],
        stacks: Iterable[StackGroup],
        unheard: Collection[int],
        failed: Collection[int] = (),
    ) -> None:
        """`unheard` holds the indexes of pods that did not answer, and `failed` the ranks that have failed."""
        self._failed = failed
        self._pod_of = {rank: assignment.name for assignment in assignments for rank in assignment.ranks}
        self._states = states
        self._unheard = {rank for assignment in assignments if assignment.index in unheard for rank in assignment.ranks}
        merged: dict[StackGroup, set[int]] = defaultdict(set)
        self._side_failures: dict[int, tuple[SideFailure, ...]] = {}
        for stack in stacks:
            if stack.side_failures:
                self._side_failures.update(dict.fromkeys(stack.ranks, stack.side_failures))
            else:
                merged[replace(stack, ranks=())].update(stack.ranks)
        self._stacks = [replace(stack, ranks=tuple(sorted(ranks))) for stack, ranks in merged.items()]

    def failure(self, finding: HangFinding) -> Failure:
        summary, remedy = self._explain(finding)
        starting = finding.timeout_name == "startup"
        failure = Failure(
            "StartupTimeout" if starting else "RankHung",
            f"{summary} {self._name_timeout(finding)}",
            remedy,
            origin="system" if starting else "user",
            restartable=finding.timeout_name not in ("startup", "collective"),
        )
        return self._with_side_failures(self._located(failure, finding.culprits), finding.culprits)

    def library_timeout(self, said: Failure, absent: Collection[int], waits: Sequence[tuple[str, set[int]]]) -> Failure:
        """`said` is what a rank got from the library. `waits` holds each line at which ranks gave up, and those."""
        waiters = {rank for _, ranks in waits for rank in ranks}
        gave_up = f"{name_ranks(waiters)} gave up waiting, at a timeout of the library's own"
        longer = "raise or remove that timeout: a `timeout=` in the code, or HOROVOD_GLOO_TIMEOUT_SECONDS."
        notes = [f"The wait of {name_ranks(ranks)} was at {line}" for line, ranks in waits[:3] if line]
        notes.append(f"It showed as: {said.summary}")
        if not absent:
            summary = f"No rank was missing when {gave_up}."
            remedy = f"see that all call the same collectives, and check the network. If it only needs longer, {longer}"
            detail = f"{self._detail((), _MOST_IN_ERROR)}\n\n{said.detail}"
            return Failure(
                "RankHung", summary, remedy, said.location, detail, restartable=True, rank=said.rank, pod=said.pod
            ).noting(*notes)
        states = [self._states[rank] for rank in absent if rank not in self._unheard]
        is_busy = bool(states) and all(_is_active(state) and state.work for state in states)
        missed = "had not joined the group" if states and not any(s.joined for s in states) else "had not arrived"
        failure = Failure(
            "RankHung",
            f"{self._who(absent)} {missed}{' and was still busy' * is_busy} when {gave_up}.",
            f"see what it does, in its stack below. If it only needs longer, {longer}",
            restartable=not is_busy,
        )
        return self._with_side_failures(self._located(failure, sorted(absent)).noting(*notes), absent)

    def whereabouts(self, failure: Failure, ranks: Collection[int]) -> Failure:
        """Adds where `ranks` are to the failure of another."""
        located = self._located(failure, sorted(ranks))
        notes = [f"{self._who([located.rank or 0])} is at {located.location}"] if located.location else []
        notes += [each.as_note() for each in self._side_failures.get(located.rank or 0, ())]
        return replace(failure.noting(*notes), detail=f"{located.detail}\n\n{failure.detail}")

    def task_timeout(self, timeout: float, finding: HangFinding | None) -> Failure:
        stalled = finding and finding.cause != "idle"
        culprits = finding.culprits if finding and stalled else range(len(self._states))
        failure = self._located(diagnoses.task_timeout(timeout), culprits)
        where = f" The line below is that of {self._who([failure.rank or 0])}." if failure.location else ""
        return replace(failure, summary=failure.summary + where)

    def overview(self) -> str:
        return self._detail((), _MOST_IN_OVERVIEW)

    def _located(self, failure: Failure, culprits: Sequence[int]) -> Failure:
        blamed = set(culprits)
        known = [stack for stack in self._stacks if stack.location and not blamed.isdisjoint(stack.ranks)]
        # Among several suspects, the one that is somewhere else than the rest is the likeliest.
        own = min((s for s in known if not s.child), key=lambda s: (len(s.ranks), s.ranks), default=None)
        rank = min(blamed.intersection(own.ranks) if own else blamed)
        children = dict.fromkeys(f"Its {s.child} is at {s.location}" for s in known if s.child and rank in s.ranks)
        return replace(
            failure,
            location=own.location if own else "",
            rank=rank,
            pod=self._pod_of[rank],
            notes=tuple(children)[:2],
            detail=self._detail(blamed, _MOST_IN_ERROR),
        )

    def _with_side_failures(self, hang: Failure, culprits: Collection[int]) -> Failure:
        """One that explains the hang leads it. Others are mentioned."""
        awaiting = {r for stack in self._stacks if stack.awaits == "helpers" and not stack.child for r in stack.ranks}
        for rank in sorted(self._side_failures.keys() & culprits, key=lambda rank: (rank != hang.rank, rank)):
            state, found = self._states[rank], self._side_failures[rank]
            still = state.still if state.collectives else state.quiet
            # Of those at the hang's start the first has caused the rest. Of older ones the last is the likeliest.
            for awaits_helpers, order in ((False, found), (rank in awaiting, found[::-1])):
                for side in order:
                    if side.explains(still=still, quiet=state.quiet, awaits_helpers=awaits_helpers):
                        return self._led_by(side, rank, hang)
        return hang.noting(*(side.as_note() for side in self._side_failures.get(hang.rank or 0, ())))

    def _led_by(self, side: SideFailure, rank: int, hang: Failure) -> Failure:
        waiting_at = self._located(hang, [rank]).location
        remedy = "fix that error. To fail at once next time, pass such errors on to the main thread."
        notes = [f"Then {hang.summary}", *([f"  at {waiting_at}"] if side.location and waiting_at else [])]
        notes += [other.as_note() for other in self._side_failures[rank] if other is not side]
        return replace(
            hang,
            summary=f"{self._who([rank])} hung after {side.subject} {side.event}",
            remedy=side.remedy or remedy,
            location=side.location or waiting_at,
            detail=f"{side.trace}\n{hang.detail}".lstrip(),
            rank=rank,
            pod=self._pod_of[rank],
            notes=tuple(notes),
        )

    def _who(self, ranks: Collection[int]) -> str:
        pods = dict.fromkeys(self._pod_of[rank] for rank in ranks)
        return f"{name_ranks(ranks)} on {'pod' if len(pods) == 1 else 'pods'} {name_some(pods, 3)}"

    def _name_timeout(self, finding: HangFinding) -> str:
        timeout = format_duration(finding.timeout)
        if finding.section_rank is not None and (section := self._states[finding.section_rank].section):
            return f"The limit of slow_section({section.name!r}) on rank {finding.section_rank} is {timeout}."
        if finding.own_timeout:
            return f"The group's own timeout is {format_duration(finding.own_timeout)}."
        if finding.timeout_name == "startup" and finding.cause == "working":
            return f"The limit is {timeout}, the longer of `startup` and `collective`."
        return f"The `{finding.timeout_name}` limit is {timeout}."

    def _explain(self, finding: HangFinding) -> tuple[str, str]:
        who, lasted = self._who(finding.culprits), format_duration(finding.lasted)
        timeout = (
            "the section's `timeout`"
            if finding.timeout_name == "section"
            else f"`Timeouts({finding.timeout_name}=...)`"
        )
        declare = f"If it only needs longer, raise {timeout}."
        if finding.timeout_name in ("hang", "collective", "idle"):
            declare = f"{_DECLARE}, or raise {timeout}."
        if finding.own_timeout and finding.timeout_name != "section":
            declare = "If it only needs longer, raise the `timeout=` that the code gives to the group."
        conditions = {self._states[rank].condition for rank in finding.culprits}
        condition = _CONDITIONS.get(min(conditions)) if len(conditions) == 1 else None
        aside = f" {'It' if len(finding.culprits) == 1 else 'Each'} {condition}." if condition else ""
        look = "find out who stopped it." if conditions == {"stopped"} else "see what it waits for, in its stack below."
        if finding.cause == "section":
            return f"{who} stayed in a slow section for {lasted}.{aside}", f"{look} {declare}"
        if finding.wait is None:
            others = ", and no rank waits in a collective" if len(self._states) > 1 else ""
            return f"{who} did no work (CPU, I/O or GPU) for {lasted}{others}.{aside}", f"{look} {declare}"

        place, waited = _describe(finding.wait), format_duration(finding.waited)
        if finding.cause == "network":
            remedy = "no rank is missing, so check the network between the pods, and their GPUs. NCCL_DEBUG=INFO helps."
            if finding.wait.spins == "gpu" and not finding.wait.by_name:
                remedy += " Mismatched collectives look the same on NCCL, so compare the stacks below too."
            return f"Every member is inside {place}, and it has not ended in {waited}: {who}.", remedy
        if finding.cause == "mismatch":
            return (
                f"Mismatched collectives: {self._factions(finding)}. They have waited for each other for {waited}.",
                "make every rank call the same collectives in the same order. Look for one in a branch or a `try`.",
            )
        missed = self._missed(finding, place)
        waiting = f"{name_ranks(finding.waiters)} waited {waited}"
        if finding.cause == "working":
            kinds = sorted({self._states[rank].work for rank in finding.culprits} - {""}) or ["other collectives"]
            return (
                f"{who} {missed} and is still busy ({', '.join(kinds)}), while {waiting}.{aside}",
                f"if this is an endless loop, fix it. {declare}",
            )
        if conditions == {"finished"}:
            return (
                f"{who} {missed}, while {waiting}.{aside}",
                "look for an early `return`, or unequal numbers of batches.",
            )
        return f"{who} {missed} and does no work, while {waiting}.{aside}", f"{look} {declare}"

    def _missed(self, finding: HangFinding, place: str) -> str:
        wait, state = finding.wait, self._states[finding.culprits[0]]
        if wait is None or wait.kind == "join" or not state.joined:
            return "never joined the group"
        if wait.kind == "transfer":
            return f"never answered {place}"
        has_entered = 0 < wait.number <= state.entered.get(wait.group, 0) and not wait.by_name
        return f"is holding up {place}" if has_entered else f"never arrived at {place}"

    def _factions(self, finding: HangFinding) -> str:
        ranks_in: dict[str, list[int]] = defaultdict(list)
        for rank in (*finding.culprits, *finding.waiters):
            ranks_in[_describe(self._states[rank].waits[0])].append(rank)
        return "; ".join(f"{self._who(ranks)} in {place}" for place, ranks in list(ranks_in.items())[:3])

    def _detail(self, culprits: Collection[int], most: int) -> str:
        ranks_doing: dict[str, list[int]] = defaultdict(list)
        for state in sorted(self._states, key=lambda state: state.rank not in culprits):
            ranks_doing[self._activity(state)].append(state.rank)
        lines = ["Ranks:", *(f"  {self._who(ranks)}: {text}" for text, ranks in list(ranks_doing.items())[:most])]
        if len(ranks_doing) > most:
            lines.append(f"  and {len(ranks_doing) - most} more states")

        def interest(stack: StackGroup) -> tuple[object, ...]:
            innocent = not any(rank in culprits for rank in stack.ranks)
            return bool(stack.child) and not stack.location, innocent, bool(stack.child), len(stack.ranks), stack.ranks

        for stack in sorted(self._stacks, key=interest)[:most]:
            owner = f"a {stack.child} of " if stack.child else ""
            lines += ["", f"Stack of {owner}{self._who(stack.ranks)}:", stack.text]
        if len(self._stacks) > most:
            lines += ["", f"{len(self._stacks) - most} more stacks are left out."]
        for rank in [rank for rank in self._side_failures if rank not in culprits][:most]:
            lines += ["", f"In {self._who([rank])}:", *(f"  {side.as_note()}" for side in self._side_failures[rank])]
        return "\n".join(lines)

    def _activity(self, state: RankState) -> str:
        if state.rank in self._unheard:
            return "its pod did not answer in time"
        if state.rank in self._failed:
            return "has lost contact with its peers, or given up waiting for them"
        parts = [f"waits in {_describe(wait)}" for wait in state.waits[:3]]
        if state.condition in _CONDITIONS:
            parts.append(_CONDITIONS[state.condition])
        if not state.waits and state.condition not in ("finished", "stopped"):
            busy = f"busy ({state.work})" if state.work and state.quiet < state.still else "making progress"
            parts.append(busy if _is_active(state) else "does no work")
        if not state.joined and not state.waits and len(self._states) > 1:
            parts.append("has not joined the group")
        if state.section:
            timeout = f", limit {format_duration(state.section.timeout)}" if state.section.timeout < math.inf else ""
            parts.append(f"in slow_section({state.section.name!r}{timeout})")
        return "; ".join(parts)


def _is_active(state: RankState) -> bool:
    return state.quiet < max(1.0, state.still / 3)


def _describe(wait: Wait) -> str:
    members = name_ranks(unpack_ranks(wait.members), most=4) if wait.members else "any rank"
    if wait.kind == "transfer":
        return f"{wait.operation} {'to' if wait.operation == 'send' else 'from'} {members}"
    if wait.kind != "collective":
        return wait.operation
    group = "the world group" if wait.group == WORLD else f"group {wait.group}"
    group += f", {members}" if wait.members else ""
    return f"{wait.operation} (collective {wait.number} of {group})" if wait.number else f"{wait.operation} ({group})"

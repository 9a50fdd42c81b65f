"""Runs the task, puts the fault in, and stands in for Kubernetes and Flyte in what follows."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import psutil

from ..adapters.clusters import DRILL_VARIABLE
from ..report.core.model import Cause, EventKind
from ..settings.values import variable
from . import faults
from .attempt import DrillAttempt, SeenEvent
from .plan import Plan
from .task import DrillError

_CHECKS_VARIABLE = "FLYTE_MULTIGPU_HEALTH_CHECKS"
# Ranks that join no group show only by a checkpoint that they are at work.
_AT_WORK: tuple[EventKind, ...] = ("round_running", "checkpoint_saved")
_TOLD = ("round_started", "check_failed", "fault", "checkpoint_resumed", "pod_lost", "lead_changed")


@dataclass
class DrillOutcome:
    injected: float = 0.0
    """As every time here, in seconds since 1970."""
    saved: SeenEvent | None = None
    """The newest checkpoint from before the recovery."""
    detected: SeenEvent | None = None
    recovered: SeenEvent | None = None
    resumed: SeenEvent | None = None
    retried: bool = False
    relaunched: bool = False
    """By a system retry within the attempt."""
    replaced: bool = False
    verdict: Cause | None = None
    """What ended the task, unless that was its success or the drill."""
    finished: bool = False
    prefix: Path | None = None
    """Of the attempt that met the fault."""


class Rehearsal:
    """In `flyte-multigpu drill`: one drill, from the task's start through the fault to its outcome."""

    def __init__(self, plan: Plan, directory: Path, say: Callable[[str], None]) -> None:
        self._plan = plan
        self._directory = directory
        self._say = say
        self._stack = contextlib.ExitStack()
        self._outcome = DrillOutcome()
        self._frozen: list[psutil.Process] = []

    def run(self) -> DrillOutcome:
        """Raises DrillError."""
        with self._stack:
            self._log = self._stack.enter_context((self._directory / "log").open("w", errors="replace"))
            try:
                self._rehearse()
            finally:
                faults.send(self._frozen, signal.SIGKILL)
        return self._outcome

    def _rehearse(self) -> None:
        plan, outcome = self._plan, self._outcome
        attempt = first = self._begin(None)
        outcome.prefix, outcome.injected = first.prefix, time.time()
        if plan.fault == "bad-node":
            outcome.detected = first.wait_for("check_failed", "round_started")
            if outcome.detected is None or outcome.detected.code != faults.BAD_NODE_CHECK:
                raise self._ended_early(first, "The drill's check did not fail, or was skipped")
        else:
            self._inject(first)
            if not plan.is_seen_by_no_pod:
                outcome.detected = first.wait_for("fault", "lead_changed", "verdict", since=outcome.injected)
                if outcome.detected is None or (outcome.detected.kind == "verdict" and not outcome.detected.code):
                    raise self._ended_early(first, "The task ended before the fault had any effect")
        faults.send(self._frozen, signal.SIGKILL)
        since = outcome.detected.timestamp if outcome.detected else time.time()
        if plan.needs_replacement:
            self._replace_victim(first)
        elif plan.fault == "suspend" and plan.task.job.layout != "single":  # A queue can only delete a lone pod.
            since = self._resume(first, "as a queue would")
        elif plan.restarts_all_pods:
            faults.send(list(map(psutil.Process, first.running())), signal.SIGTERM)
            since = self._resume(first, "as a JobSet would")
        outcome.recovered = self._await_recovery(first, since)
        before = outcome.recovered.timestamp if outcome.recovered else time.time()
        saves = [event for event in first.events if event.kind == "checkpoint_saved" and event.timestamp <= before]
        outcome.saved = saves[-1] if saves else None
        retry = None if outcome.recovered else self._retry_of(first)
        if retry == "system" and plan.task.retries_in_attempt:
            since, outcome.relaunched = self._resume(first, "as Flyte's system retry would"), True
            outcome.recovered = self._await_recovery(first, since)
        elif retry:
            first.stop()
            self._say("The attempt is over. Starting the next, as Flyte would.")
            attempt, outcome.retried = self._begin(first), True
            outcome.recovered = self._await_recovery(attempt, 0.0)
        self._follow(attempt, 0.0 if outcome.retried else since)

    def _begin(self, previous: DrillAttempt | None) -> DrillAttempt:
        plan = self._plan
        prefix = self._directory / ("retry" if previous else "attempt")
        prefix.mkdir()
        job = plan.task.agents(plan.job, self._directory, prefix, previous.prefix if previous else None, self._log)
        attempt = DrillAttempt(self._stack.enter_context(job), prefix, self._tell)
        for index in range(plan.job.pods):
            self._start_pod(attempt, index, is_bad=plan.fault == "bad-node" and index == plan.victim and not previous)
        return attempt

    def _start_pod(self, attempt: DrillAttempt, index: int, *, is_bad: bool = False) -> None:
        plan, variables = self._plan, {}
        if plan.task.job.layout != "single" or plan.task.retries_in_attempt:
            variables[DRILL_VARIABLE] = plan.task.job.layout
        if is_bad:
            checks = variable({**os.environ, **plan.task.environment}, _CHECKS_VARIABLE)
            variables[_CHECKS_VARIABLE] = f"{checks},{faults.BAD_NODE_CHECK}"
        attempt.start(index, variables, gpus_of=index if index < plan.job.max_pods else plan.victim)

    def _tell(self, event: SeenEvent) -> None:
        if event.kind in _TOLD:
            self._say(event.text)

    def _inject(self, attempt: DrillAttempt) -> None:
        plan = self._plan
        if attempt.wait_for(*_AT_WORK, "fault"):
            attempt.wait_for("checkpoint_saved", timeout=plan.checkpoint_timeout)
        if attempt.wait_for("verdict", "fault", timeout=0) or attempt.is_over:
            raise self._ended_early(attempt, "The task ended or failed before the fault was due")
        agent, pod = attempt.agents[plan.victim], f"pod local-worker-{plan.victim}"
        if plan.fault in ("crash", "hang"):
            if (found := faults.last_rank(agent)) is None:
                raise self._ended_early(attempt, "The rank ended before the fault was due")
            number, rank = found
            how = signal.SIGKILL if plan.fault == "crash" else signal.SIGSTOP
            self._outcome.injected = time.time() - 0.001  # Events are stamped to the millisecond.
            faults.send([rank], how)
            self._say(f"Sent {how.name} to rank {number}.")
            return
        self._outcome.injected = time.time() - 0.001
        if plan.fault == "preempt":
            faults.send([psutil.Process(agent)], signal.SIGTERM)
            self._say(f"Sent SIGTERM to {pod}.")
        elif plan.fault == "suspend":
            faults.send([psutil.Process(each) for each in attempt.agents.values()], signal.SIGTERM)
            self._say("Sent SIGTERM to every pod.")
        else:
            self._frozen = faults.freeze(agent)
            self._say(f"Froze every process of {pod}, as if its node had died.")

    def _replace_victim(self, attempt: DrillAttempt) -> None:
        """Kubernetes starts a pod's replacement only once the pod is gone."""
        attempt.await_exit(self._plan.victim)
        if not attempt.is_over:
            self._start_pod(attempt, self._plan.victim)
            self._outcome.replaced = True
            self._say("Started a replacement for the pod.")

    def _resume(self, attempt: DrillAttempt, why: str) -> float:
        """Returns when it did so. Whatever the old pods said at their end is no longer the attempt's result."""
        for index in attempt.agents:
            attempt.await_exit(index)
        resumed_at = time.time()
        for index in list(attempt.agents):
            self._start_pod(attempt, index)
        self._say(f"Started new pods in the same attempt, {why}.")
        return resumed_at

    def _await_recovery(self, attempt: DrillAttempt, since: float) -> SeenEvent | None:
        started = attempt.wait_for("round_started", since=since)
        return attempt.wait_for(*_AT_WORK, since=started.timestamp) if started else None

    def _retry_of(self, attempt: DrillAttempt) -> Literal["user", "system"] | None:
        """Which of its retries Flyte would spend."""
        report = attempt.report()
        if report is None:  # Its only pod died without a word.
            return "system"
        verdict = report.verdict
        is_retried = verdict and verdict.recoverable and (verdict.origin == "system" or self._plan.task.retries)
        return verdict.origin if verdict and is_retried else None

    def _follow(self, attempt: DrillAttempt, since: float) -> None:
        plan, outcome = self._plan, self._outcome
        if plan.to_end:
            attempt.wait_for()
        elif outcome.recovered and plan.fault != "bad-node":
            # A new checkpoint shows that the work goes on, and that the task has resumed if it ever will.
            attempt.wait_for(
                "checkpoint_saved", "fault", since=outcome.recovered.timestamp, timeout=plan.checkpoint_timeout
            )
        outcome.resumed = attempt.wait_for("checkpoint_resumed", since=since, timeout=0)
        again = outcome.recovered and attempt.wait_for("fault", since=outcome.recovered.timestamp, timeout=0)
        if attempt.wait_for("verdict", since=since, timeout=0):
            attempt.wait_for()
            report = attempt.report()
            outcome.verdict = report.verdict if report else None
            outcome.finished = bool(report and not report.verdict)
        elif again:
            outcome.verdict = Cause(again.code, again.text)
        if not attempt.is_over:
            self._say("That is enough to tell. Stopping the task with SIGTERM.")

    def _ended_early(self, attempt: DrillAttempt, what: str) -> DrillError:
        trouble = attempt.wait_for("fault", "check_failed", "verdict", timeout=0)
        if trouble and trouble.code:
            return DrillError(f"{what}. {trouble.code}: {trouble.text} See {self._directory / 'log'}")
        return DrillError(
            f"{what}. Give it more work with --input, or lower --patience. Its log is {self._directory / 'log'}"
        )

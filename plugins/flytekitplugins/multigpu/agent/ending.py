"""How a pod exits. Flyte reads `error.pb` only from a job that succeeded, and one clean exit ends a PyTorchJob."""

from __future__ import annotations

import asyncio
import os
import signal
import time
from collections.abc import Callable

from ..adapters.kubeflow import exit_timing
from ..protocol.messages import MPI_LAUNCHER_INDEX, Verdict
from ..protocol.roster import Roster
from ..protocol.wire import Message
from ..system.logs import log
from .context import Pod

FAIL_ON_ERROR_VARIABLE = "FLYTE_FAIL_ON_ERROR"
_POLL_INTERVAL = 0.05


async def settle_and_exit(pod: Pod, proposal: Verdict) -> None:
    verdict = await pod.attempt_store.settle(proposal)
    await pod.listener.sign_off(verdict)
    exit_with(pod, verdict)


async def announce_and_exit(pod: Pod, stored: Verdict, roster: Roster, tell_all: Callable[[Message], None]) -> None:
    """The lead's way out. It sees the other pods' events, so it chooses the moment, and goes first."""
    pod.exit_timing.verdict_at = time.monotonic()
    if _can_tie(pod):
        await _wait_for_quiet(pod, roster)
        if exit_timing.all_present(roster, pod.settings, time.monotonic()):
            tell_all(exit_timing.AllPresent())
    pod.exit_timing.cleared = True
    tell_all(stored)
    exit_with(pod, stored)


def exit_with(pod: Pod, stored: Verdict) -> None:
    """Ends the agent, at once or when its turn has come."""
    if pod.identity.is_local and pod.identity.index != 0:
        pass  # A local run's pods share one terminal.
    elif stored.failure is None:
        log.info("The task succeeded: every rank finished.")
    else:
        log.error(f"The task failed with {stored.failure.code}: {stored.failure.headline()}")
    # Among several pods a failing exit would only restart the container, and hide the error.
    asked_to_fail = os.environ.get(FAIL_ON_ERROR_VARIABLE, "").lower() in ("true", "t", "1")
    code = 1 if stored.failure and asked_to_fail and pod.settings.job.layout == "single" else 0
    if _time_to_turn(pod) <= 0:
        pod.exit(code)
    else:
        pod.exit_timing.waiting = asyncio.create_task(_exit_in_turn(pod, code))


def exit_without_verdict(pod: Pod, reason: str) -> None:
    """Neither ends nor fails the job: any Failed pod would fail an MPIJob."""
    if pod.exit_timing.verdict_at is not None:
        return  # Its clean exit is due within the grace period.
    log.warning(f"Leaving the job: {reason}.")
    is_mpi_worker = pod.settings.job.layout == "mpi" and pod.identity.index != MPI_LAUNCHER_INDEX
    pod.exit(0 if is_mpi_worker else 128 + signal.SIGTERM)


def _can_tie(pod: Pod) -> bool:
    """The operator never stamps an MPIJob of ours as `Restarting`."""
    return pod.settings.job.layout == "pytorch" and not pod.identity.is_local


def _time_to_turn(pod: Pod) -> float:
    timing, now = pod.exit_timing, time.monotonic()
    if timing.verdict_at is None:
        timing.verdict_at = now
    return timing.due(pod.settings, pod.identity.index) - now if _can_tie(pod) and not timing.cleared else 0.0


async def _exit_in_turn(pod: Pod, code: int) -> None:
    await pod.cancel_background()  # Or a follower would go on looking for the lead.
    while (left := _time_to_turn(pod)) > 0:  # SIGTERM changes it.
        await asyncio.sleep(min(left, _POLL_INTERVAL))
    pod.exit(code)


async def _wait_for_quiet(pod: Pod, roster: Roster) -> None:
    began = changed = now = time.monotonic()
    states = exit_timing.pod_states(roster)
    while not exit_timing.all_present(roster, pod.settings, now):
        if (current := exit_timing.pod_states(roster)) != states:
            states, changed = current, now
        latest = min(began + exit_timing.LONGEST_WAIT_FOR_QUIET, pod.exit_timing.last_moment(pod.settings))
        if now >= min(changed + exit_timing.QUIET_TIME, latest):
            return
        await asyncio.sleep(_POLL_INTERVAL)
        now = time.monotonic()

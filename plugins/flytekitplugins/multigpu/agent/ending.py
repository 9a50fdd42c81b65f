"""How a pod exits. Flyte reads `error.pb` only from a job that succeeded, so a pod with any verdict exits with 0."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable

from ..protocol.messages import Verdict
from ..protocol.roster import Roster
from ..protocol.wire import Message
from ..system.logs import log
from .context import Pod

_POLL_INTERVAL = 0.05
_LAST_LOOK_TIMEOUT = 1.0


async def settle_and_exit(pod: Pod, proposal: Verdict) -> None:
    verdict = await pod.attempt_store.settle(proposal)
    await pod.listener.sign_off(verdict)
    exit_with(pod, verdict)


async def announce_and_exit(pod: Pod, stored: Verdict, roster: Roster, tell_all: Callable[[Message], None]) -> None:
    """The lead's way out."""
    pod.exit_timing.verdict_at = time.monotonic()
    await pod.cluster.prepare_exit(pod, roster, tell_all)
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
    fails = stored.failure and pod.invocation.fails_on_error and pod.cluster.is_one_pod
    code = 1 if fails else pod.cluster.exit_status(pod.identity, stored)
    if pod.exit_timing.verdict_at is None:
        pod.exit_timing.verdict_at = time.monotonic()
    if pod.cluster.time_to_exit(pod) <= 0 and not stored.is_provisional:
        pod.exit(code)
    else:
        pod.exit_timing.waiting = asyncio.create_task(_exit_in_turn(pod, stored, code))


def exit_without_verdict(pod: Pod, reason: str) -> None:
    """Neither ends nor fails the job."""
    if pod.exit_timing.verdict_at is not None:
        return  # Its clean exit is due within the grace period.
    log.warning(f"Leaving the job: {reason}.")
    pod.exit(pod.cluster.leaving_status(pod.identity))


async def _exit_in_turn(pod: Pod, stored: Verdict, code: int) -> None:
    await pod.cancel_background()  # Or a follower would go on looking for the lead.
    while (left := pod.cluster.time_to_exit(pod)) > 0:  # SIGTERM changes it.
        await asyncio.sleep(min(left, _POLL_INTERVAL))
    with contextlib.suppress(asyncio.TimeoutError):
        if await asyncio.wait_for(pod.attempt_store.was_withdrawn(stored), _LAST_LOOK_TIMEOUT):
            log.warning("Leaving the job, which other pods have resumed.")
            code = pod.cluster.leaving_status(pod.identity)
    pod.exit(code)

"""A pod's life as the lead and as a follower, which can alternate until the attempt has its verdict."""

from __future__ import annotations

import contextlib

from ..coordinator.record import Succession
from ..protocol import diagnoses
from ..protocol.messages import StopReason
from ..system.logs import log
from .context import Pod
from .follower import Follower
from .lead import Lead
from .lease import Lease
from .round_runner import RoundRunner


async def take_part(pod: Pod, runner: RoundRunner) -> None:
    follower, lease = Follower(pod, runner), None
    if pod.identity.index == pod.cluster.lead_index:
        is_fenced = await _can_fence(pod)
        if pod.cluster.is_one_pod and not (is_fenced or pod.attempt_store.holds_retries):
            await _lead(pod, runner, None)
            return
        lease = Lease(pod, Succession() if is_fenced else None)
        if not lease.is_own(await lease.claim()):
            lease.close()
            lease = None
    while True:
        with contextlib.closing(lease or await follower.run()) as held:
            await _lead(pod, runner, held)
        runner.stop(StopReason.FAILED)
        follower.stand_back()
        lease = None


async def _can_fence(pod: Pod) -> bool:
    # A plain function may not be run twice, except by Flyte's own retry.
    if not pod.cluster.can_resume or (pod.settings.job.launcher == "single" and not pod.attempt_store.holds_retries):
        return False
    if not (is_fenced := await pod.attempt_store.can_fence()):
        log.warning(diagnoses.NO_SUCCESSOR)
    return is_fenced


async def _lead(pod: Pod, runner: RoundRunner, lease: Lease | None) -> None:
    pod.is_lead = True
    await Lead(pod, runner, lease).run()
    pod.is_lead = False

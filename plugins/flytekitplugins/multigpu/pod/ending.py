"""How a pod exits. Flyte reads `error.pb` only from a job that succeeded, and one clean exit ends a PyTorchJob."""

from __future__ import annotations

import os
import signal

from ..gang.messages import MPI_LAUNCHER_INDEX, Verdict
from .context import Pod
from .logs import log

FAIL_ON_ERROR_VARIABLE = "FLYTE_FAIL_ON_ERROR"


async def settle_and_exit(pod: Pod, proposal: Verdict) -> None:
    verdict = await pod.ledger.settle(proposal)
    await pod.witness.sign_off(verdict)
    exit_with(pod, verdict)


def exit_with(pod: Pod, stored: Verdict) -> None:
    if pod.identity.folded and pod.identity.index != 0:
        pass  # A local run's pods share one terminal.
    elif stored.failure is None:
        log.info("The task succeeded: every rank finished.")
    else:
        log.error(f"The task failed with {stored.failure.code}: {stored.failure.headline()}")
    # Among several pods a failing exit would only restart the container, and hide the error.
    asked_to_fail = os.environ.get(FAIL_ON_ERROR_VARIABLE, "").lower() in ("true", "t", "1")
    pod.exit(1 if stored.failure and asked_to_fail and pod.settings.job.layout == "single" else 0)


def exit_without_verdict(pod: Pod, reason: str) -> None:
    """Neither ends nor fails the job: any Failed pod would fail an MPIJob."""
    log.warning(f"Leaving the job: {reason}.")
    is_mpi_worker = pod.settings.job.layout == "mpi" and pod.identity.index != MPI_LAUNCHER_INDEX
    pod.exit(0 if is_mpi_worker else 128 + signal.SIGTERM)

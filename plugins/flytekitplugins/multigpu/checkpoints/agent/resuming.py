"""Looks at FLYTE_MULTIGPU_RESUME_FROM before any rank starts, so that a wrong address costs no training."""

from __future__ import annotations

from ...agent.service import Service
from ...protocol import wire
from ...protocol.failure import Failed, setup_error
from ...protocol.messages import Ready
from ...settings.platform import RESUME_FROM
from ...storage.errors import StoreError, Unavailable
from ...storage.outage import Outage, ride_out_async
from ...system.logs import log
from ..core.format import root_of
from ..core.resuming import Inheritance

_REMEDY = (
    "give it the address from the last line of the earlier execution's error, or from `flyte-multigpu checkpoints "
    "list EXECUTION`. To begin from nothing, unset it."
)


class Resuming(Service):
    async def pod_prepared(self, ready: Ready) -> None:
        pod, prefixes = self.pod, self.pod.invocation.checkpoints
        if not (prefixes and prefixes.resume_from and pod.identity.hosts_ranks):
            return
        try:
            answer = await ride_out_async(
                lambda: pod.storage.call("inherit", prefixes.current),
                Outage("look for the checkpoint to resume from"),
            )
        except Unavailable as error:
            summary = f"pod {pod.identity.name} cannot reach the checkpoints that {RESUME_FROM} names: {error}"
            raise Failed(setup_error(summary, "check that the pod can reach the store.", recoverable=True)) from error
        except StoreError as error:
            summary = f"pod {pod.identity.name} cannot read {RESUME_FROM}={prefixes.resume_from}: {error}"
            raise Failed(setup_error(summary, f"let the task's role read and list there, or {_REMEDY}")) from error
        found = wire.decode_as(Inheritance, (answer or "").encode())
        if found.problem:
            raise Failed(setup_error(f"{found.problem}.", _REMEDY))
        for sentence in found.passed_by:
            log.warning(sentence)
        if found.prefixes:
            log.info(f"Until this execution has a checkpoint of its own, it goes on from {root_of(found.prefixes[0])}.")

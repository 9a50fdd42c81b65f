"""An MPIJob: its launcher leads and hosts no rank. The operator never stamps one of ours as `Restarting`.

Only the launcher's clean exit ends the job. The pod of one whose node is lost stays until it is removed by force.
The operator then starts another, which finds the verdict and exits.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import time
from collections.abc import Mapping
from pathlib import Path

from ...agent.cluster import Cluster, pod_names
from ...agent.context import Pod
from ...agent.identity import Identity
from ...coordinator.record import LeadRecord
from ...protocol.wire import Message
from ...storage.errors import StoreError
from ...system.logs import ProcessLog, log
from . import launcher_removal, variables
from .launcher_removal import LauncherRemoval, RemoveLauncher
from .workers import not_in_a_job, worker_index

_NAMESPACE_FILE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_REMOVAL_TIMEOUT = 120.0


class MpiJob(Cluster):
    is_one_pod = False
    lead_index = -1
    replaces_pods = True

    def identify(self, environ: Mapping[str, str]) -> Identity:
        # Only the best name counts: with `hostNetwork` the others are the node's, which may end in "-worker-7".
        name, node = environ.get(variables.POD_NAME) or pod_names(environ)[0], environ.get("NODE_NAME", "")
        if name.endswith("-launcher") or ("OMPI_MCA_orte_default_hostfile" in environ and "-worker-" not in name):
            return Identity(self.lead_index, name, node)
        if (index := worker_index(name)) is None:
            raise not_in_a_job("mpi", environ)
        return Identity(index, name, node)

    def name_of(self, index: int, own: Identity) -> str:
        return f"{_job_name(own)}-launcher" if index == self.lead_index else f"{_job_name(own)}-worker-{index}"

    def leaving_status(self, own: Identity) -> int:
        """Any Failed pod would fail the job, and only the launcher's clean exit ends it."""
        return 0 if own.hosts_ranks else super().leaving_status(own)

    async def end_job(self, pod: Pod, lead: LeadRecord | None, silent_since: float) -> None:
        if not pod.identity.hosts_ranks:
            return  # This is the launcher, whose exit ends the job.
        name, namespace = pod.name_of(self.lead_index), _namespace()
        kubectl = f"kubectl --namespace {namespace or '<namespace>'}"
        if lead is None:
            log.warning(
                f"Flyte shows this task as running until pod {name} has started and exited. "
                f"To end the wait, run: {kubectl} delete mpijob {_job_name(pod.identity)}"
            )
            return
        if (lead := await _once_silent(pod, lead, silent_since)) is None:
            return
        outcome = await _remove(pod, RemoveLauncher(namespace, pod.identity.name, name, lead.addresses))
        if outcome.removed:
            log.info(f"Removed the silent launcher, pod {name}. The one that replaces it will end the job.")
        elif outcome.obstacle:
            log.warning(
                f"This pod cannot remove the silent launcher, because {outcome.obstacle}. If the launcher's node is "
                "lost, Flyte shows this task as running until its pod is gone. "
                f"To end the wait, run: {kubectl} delete pod {name} --force --grace-period=0"
            )


def _job_name(own: Identity) -> str:
    return own.name.rpartition("-worker-")[0] if own.hosts_ranks else own.name.removesuffix("-launcher")


def _namespace() -> str:
    with contextlib.suppress(OSError):
        return os.environ.get(variables.POD_NAMESPACE) or _NAMESPACE_FILE.read_text().strip()
    return ""


async def _once_silent(pod: Pod, lead: LeadRecord, since: float) -> LeadRecord | None:
    """A launcher that lives ends the job itself. The operator then deletes this pod, and the result is None."""
    while pod.exit_timing.sigterm_at is None:
        if time.monotonic() < since + pod.settings.timeouts.node_lost:
            await asyncio.sleep(0.05)
            continue
        try:
            newest = await pod.attempt_store.lead()
        except StoreError:
            return lead
        if newest is None or newest == lead:
            return lead
        lead, since = newest, time.monotonic()
    return None


async def _remove(pod: Pod, request: RemoveLauncher) -> LauncherRemoval:
    process = await pod.spawner.start(launcher_removal.__name__, "kubernetes", ProcessLog("multigpu"), fresh=True)
    answer: Message | None = None
    with contextlib.closing(process.link), contextlib.suppress(asyncio.TimeoutError):
        process.link.send(request)
        answer = await asyncio.wait_for(process.link.receive(), _REMOVAL_TIMEOUT)
    return answer if isinstance(answer, LauncherRemoval) else LauncherRemoval(obstacle="its request got no answer")

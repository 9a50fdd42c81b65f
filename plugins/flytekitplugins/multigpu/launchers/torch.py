"""torchrun's contract: a c10d store that no rank hosts, and its environment."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from importlib import metadata
from typing import ClassVar

from ..agent.context import Pod
from ..agent.launcher import RankLauncher
from ..protocol.failure import Failed, setup_error
from ..protocol.messages import Open, Rendezvous, Start
from ..protocol.workload import workload
from ..settings import torch_versions
from ..settings.platform import Settings
from ..system.logs import ProcessLog
from . import defaults, torch_store


def _require_recent_torch(pod_name: str) -> None:
    with contextlib.suppress(metadata.PackageNotFoundError):  # As with a build that is only on the import path.
        if torch_versions.is_too_old(version := metadata.version("torch")):
            summary = f"pod {pod_name} has torch {version}, and this task needs {torch_versions.OLDEST} or later."
            raise Failed(setup_error(summary, "upgrade torch in the task's image."))


class TorchLauncher(RankLauncher):
    required_packages: ClassVar[Mapping[str, str]] = {"torch": "add it to the task's image."}
    preloaded_modules = ("torch", "torch.distributed", torch_store.__name__)
    task_modules = ("flytekitplugins.multigpu.tasks.elastic_torch",)

    def pod_environment(self, settings: Settings, environ: Mapping[str, str]) -> dict[str, str]:
        return {
            **defaults.thread_limit(settings, environ),
            **defaults.unless_set(environ, {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}),
        }

    async def open(self, pod: Pod, request: Open) -> Rendezvous:
        _require_recent_torch(pod.identity.name)
        # A new store for each round, or restarted ranks would read their dead peers' addresses.
        store = await pod.spawner.start(torch_store.__name__, "c10d-store", ProcessLog("c10d store"))
        store.link.send(request)
        answer = await store.link.receive()
        store.link.close()
        if not isinstance(answer, torch_store.StoreListening):
            failure = setup_error(f"pod {pod.identity.name} could not start torch's c10d store.", recoverable=True)
            raise Failed(failure.with_output_tail(await store.output_tail()))
        return Rendezvous({"MASTER_ADDR": request.address, "MASTER_PORT": str(answer.port)})

    def rank_environment(self, pod: Pod, start: Start, rank: int) -> dict[str, str]:
        error_file = pod.directory / f"round-{start.round}" / f"rank-{rank}" / "error.json"
        variables = {
            "MASTER_ADDR": start.rendezvous.shared["MASTER_ADDR"],
            "MASTER_PORT": start.rendezvous.shared["MASTER_PORT"],
            "RANK": rank,
            "WORLD_SIZE": start.world_size,
            "LOCAL_RANK": rank - start.assignment.first_rank,
            "LOCAL_WORLD_SIZE": start.assignment.slots,
            "GROUP_RANK": start.position,
            "GROUP_WORLD_SIZE": start.pods,
            "ROLE_NAME": "default",
            "ROLE_RANK": rank,
            "ROLE_WORLD_SIZE": start.world_size,
            "TORCHELASTIC_RUN_ID": workload().names()[1] or "none",
            "TORCHELASTIC_RESTART_COUNT": start.restarts,
            "TORCHELASTIC_MAX_RESTARTS": start.restarts + start.restarts_left,
            "TORCHELASTIC_USE_AGENT_STORE": True,
            "TORCHELASTIC_ERROR_FILE": error_file,
        }
        return {
            **{name: str(value) for name, value in variables.items()},
            **defaults.interfaces(start, os.environ, "GLOO_SOCKET_IFNAME", "TP_SOCKET_IFNAME"),
        }

"""A job as its author asked for it, and the agent's command line that carries it to the pods."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from .timeouts import Timeouts

StartMethod = Literal["forkserver", "fork", "spawn"]
NumaBinding = Literal["node", "socket", "exclusive", "core-complex", "off"]

AGENT_COMMAND = ("flyte-multigpu", "pod")
# For `python -c`, which puts the working directory first on the import path, where a user's file could hide a library.
RUN_CLI = "import sys; sys.path[:] = filter(None, sys.path); from flytekitplugins.multigpu.cli import main; main()"
EXECUTE_COMMANDS = ("pyflyte-execute", "pyflyte-map-execute")
FLYTE2_COMMAND = "a0"
# As Flyte 2's torch plugin names it.
COLLECTIVE_TIMEOUT_VARIABLE = "FLYTE_NCCL_COLLECTIVE_TIMEOUT_SEC"
# What a pod needs after `shutdown` to store the verdict. With the default, that makes Kubernetes' own 30 s.
VERDICT_TIME = 5
MAX_PODS = 4096
MAX_RANKS_PER_POD = 256
# Flyte and Kubernetes keep counts and seconds in 32 bits.
MAX_COUNT = 2**31 - 1


@dataclass(frozen=True)
class JobRequest:
    """None means that the author left the choice to the platform."""

    launcher: str
    """A key of `launchers.LAUNCHERS`."""
    layout: str = "single"
    """A key of `adapters.clusters.CLUSTERS`."""
    min_pods: int = 1
    max_pods: int = 1
    spares: int = 0
    ranks_per_pod: int | Literal["auto"] = 1
    start_method: StartMethod | None = None
    max_restarts: int | None = None
    report_only: bool | None = None
    timeouts: Timeouts = field(default_factory=Timeouts)
    last_call: float | None = None
    monitor_interval: float | None = None
    user_checks: tuple[str, ...] = ()
    skip_checks: tuple[str, ...] | None = None
    numa_binding: NumaBinding | None = None
    auto_resume: bool | None = None

    @property
    def pods(self) -> int:
        """How many pods can host ranks. An MPIJob's launcher comes on top."""
        return self.max_pods + self.spares

    def launcher_command(self) -> list[str]:
        return ["horovodrun", "--gloo"] if self.launcher == "horovod" else []

    def agent_command(self) -> list[str]:
        """Registered tasks keep these flags for good, so `cli/pod.py` may only ever add to them."""
        options = {
            "launcher": self.launcher,
            "layout": self.layout,
            "min-pods": self.min_pods,
            "max-pods": self.max_pods,
            "spares": self.spares or None,
            "ranks-per-pod": self.ranks_per_pod,
            "start-method": self.start_method,
            "max-restarts": self.max_restarts,
            "report-only": self.report_only,
            "numa-binding": self.numa_binding,
            "auto-resume": self.auto_resume,
            "last-call": self.last_call,
            "monitor-interval": self.monitor_interval,
            "skip-checks": None if self.skip_checks is None else ",".join(self.skip_checks),
        }
        return [
            *AGENT_COMMAND,
            *(f"--{name}={value}" for name, value in options.items() if value is not None),
            *(f"--timeout={name}={seconds!r}" for name, seconds in self.timeouts.explicit().items()),
            *(f"--user-check={name}" for name in self.user_checks),
            "--",
        ]

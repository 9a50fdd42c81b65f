"""torch.distributed on one pod or many, as a drop-in for kfpytorch's `Elastic`."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from flytekit.extend import TaskPlugins
from flytekitplugins.kfpytorch import Elastic

from ..settings.job import JobRequest
from ..settings.platform import DEFAULT_MAX_RESTARTS
from ..settings.timeouts import ResolvedTimeouts, to_seconds
from . import kubeflow, options
from .supervised import SupervisedTask

_START_UP_WAITS = ("join_timeout", "timeout", "read_timeout")
_INSTEAD = {
    "close_timeout": "Timeouts(shutdown=...) bounds the end of a job",
    "heartbeat_timeout": "Timeouts(node_lost=...) bounds a pod's silence",
    "keep_alive_interval": "Timeouts(node_lost=...) bounds a pod's silence",
    "keep_alive_max_attempt": "Timeouts(node_lost=...) bounds a pod's silence",
}


@dataclass
class ElasticTorch(options.Supervision, Elastic):
    """Runs the task's function on every rank, in `torchrun`'s environment. Rank 0's return value is the task's.

    Takes every field of kfpytorch's `Elastic`. Raises ValueError for a value that cannot be honoured.
    """

    nnodes: int | str = 1
    """How many pods, or a range such as "2:4"."""
    nproc_per_node: int | str = 1
    """Ranks in each pod. "auto" means one for each visible GPU."""
    start_method: str = options.DEFAULT_START_METHOD
    monitor_interval: float = options.Default(5)
    """The longest time between two looks at the ranks. An exit is seen at once."""
    max_restarts: int = options.Default(DEFAULT_MAX_RESTARTS)
    rdzv_configs: dict[str, Any] = field(default_factory=dict)
    increase_shared_mem: bool = True
    run_policy: Any = None
    spares: int = field(default=0, kw_only=True)
    """Further pods, checked and warm, that wait to step in."""

    def request(self) -> JobRequest:
        interval = to_seconds("monitor_interval", self.monitor_interval)
        job = self._request(
            "torch",
            **options.pod_counts(self.nnodes, self.spares),
            ranks_per_pod=options.ranks_per_pod("nproc_per_node", self.nproc_per_node),
            start_method=options.start_method(self.start_method),
            monitor_interval=None if isinstance(self.monitor_interval, options.Default) else interval,
        )
        kubeflow.run_policy(job, self.run_policy)
        return _with_rendezvous(job, self.rdzv_configs or {})


def _with_rendezvous(job: JobRequest, configs: dict[str, Any]) -> JobRequest:
    for key in configs.keys() - {*_START_UP_WAITS, "last_call_timeout"}:
        instead = _INSTEAD.get(key, f"{', '.join(_START_UP_WAITS)} and last_call_timeout are honoured")
        raise ValueError(
            f"rdzv_configs[{key!r}] sets a part of torchelastic's rendezvous, which is not used. {instead}"
        )
    waits = [to_seconds(f"rdzv_configs[{key!r}]", configs[key]) for key in _START_UP_WAITS if key in configs]
    # Only join_timeout bounds the whole wait for pods. The others can ask for more time, but not for less.
    if "join_timeout" in configs or max(waits, default=0) > ResolvedTimeouts().overridden_by(job.timeouts).startup:
        job = options.with_limit(job, "startup", max(waits), "rdzv_configs")
    if (last_call := configs.get("last_call_timeout")) is not None:
        seconds = 0.0 if last_call == 0 else to_seconds("rdzv_configs['last_call_timeout']", last_call)
        job = dataclasses.replace(job, last_call=seconds)
    return job


TaskPlugins.register_pythontask_plugin(ElasticTorch, SupervisedTask)

"""torch.distributed on one pod or many, as a drop-in for the stock plugins' `Elastic`."""

from __future__ import annotations

import dataclasses
from dataclasses import KW_ONLY, dataclass, field
from types import ModuleType
from typing import Any

import wrapt

from ..settings.job import COLLECTIVE_TIMEOUT_VARIABLE, JobRequest
from ..settings.platform import DEFAULT_MAX_RESTARTS
from ..settings.timeouts import ResolvedTimeouts, to_seconds
from . import kubeflow, options, sdks

_START_UP_WAITS = ("join_timeout", "timeout", "read_timeout")
_INSTEAD = {
    "close_timeout": "Timeouts(shutdown=...) bounds the end of a job",
    "heartbeat_timeout": "Timeouts(node_lost=...) bounds a pod's silence",
    "keep_alive_interval": "Timeouts(node_lost=...) bounds a pod's silence",
    "keep_alive_max_attempt": "Timeouts(node_lost=...) bounds a pod's silence",
}
_NCCL_VARIABLES = {
    "nccl_heartbeat_timeout_sec": "TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC",
    "nccl_async_error_handling": "TORCH_NCCL_ASYNC_ERROR_HANDLING",
    "nccl_collective_timeout_sec": COLLECTIVE_TIMEOUT_VARIABLE,
    "nccl_enable_monitoring": "TORCH_NCCL_ENABLE_MONITORING",
}


@dataclass
class _StockOrder:
    """The places of the arguments that kfpytorch's `Elastic` takes by position."""

    nnodes: Any
    nproc_per_node: Any
    start_method: Any
    monitor_interval: Any
    max_restarts: Any


@dataclass
class ElasticTorch(options.Supervision, _StockOrder):
    """Runs the task's function on every rank, in `torchrun`'s environment. Rank 0's return value is the task's.

    Takes every field of both Flytes' `Elastic`. Raises ValueError for a value that cannot be honoured.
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
    _: KW_ONLY
    scheduler: options.Scheduler = "kubeflow"
    """What makes the pods of a job of several. "jobset" needs Flyte 2."""
    rdzv_backend: str = "c10d"
    nccl_heartbeat_timeout_sec: int | None = None
    nccl_async_error_handling: bool | None = None
    nccl_collective_timeout_sec: int | None = None
    nccl_enable_monitoring: bool | None = None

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
        options.check_scheduler(self.scheduler)
        self.variables()
        if self.rdzv_backend != "c10d":
            raise ValueError(
                f"rdzv_backend={self.rdzv_backend!r} cannot be honoured: pods find each other through the blob store, "
                "and ranks meet at a c10d store that is made for each round. Remove it"
            )
        return _with_rendezvous(job, self.rdzv_configs or {})

    def variables(self) -> dict[str, str]:
        found = {}
        for name, variable in _NCCL_VARIABLES.items():
            if (value := getattr(self, name)) is None:
                continue
            if not name.endswith("_sec") and not isinstance(value, bool):
                raise ValueError(f"{name} must be True or False, not {value!r}")
            found[variable] = str(options.whole_number(name, value) if name.endswith("_sec") else int(value))
        return found

    def refuse_on_flyte1(self) -> None:
        options.refuse_jobset(self.scheduler)
        for name, variable in _NCCL_VARIABLES.items():
            if getattr(self, name) is not None:
                is_timeout = variable == COLLECTIVE_TIMEOUT_VARIABLE
                instead = "pass `timeout` to init_process_group" if is_timeout else f"set {variable} in `environment`"
                raise ValueError(f"{name} is a field of Flyte 2's Elastic. On Flyte 1, {instead}")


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


def _extend_stock_config(kfpytorch: ModuleType) -> None:
    """Programs may ask whether a config is an `Elastic`. Importing it would bring flytekit into Flyte 2's ranks."""
    ElasticTorch.__bases__ += (kfpytorch.Elastic,)


wrapt.register_post_import_hook(_extend_stock_config, "flytekitplugins.kfpytorch")
sdks.offer_to_flytekit()

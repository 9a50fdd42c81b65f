"""Multi-GPU Flyte tasks that start fast, survive faults, and say what went wrong."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import checkpoints as checkpoints
    from .scripts.running import run_module as run_module
    from .scripts.running import run_script as run_script
    from .sections import slow_section as slow_section
    from .settings.timeouts import Timeouts as Timeouts
    from .tasks.elastic_torch import ElasticTorch as ElasticTorch
    from .tasks.flyte2_image import multigpu_flyte2_image as multigpu_flyte2_image
    from .tasks.guarded import Guarded as Guarded
    from .tasks.horovod_job import HorovodJob as HorovodJob
    from .tasks.image import multigpu_image as multigpu_image
    from .tasks.kubeflow import CleanPodPolicy as CleanPodPolicy
    from .tasks.kubeflow import Launcher as Launcher
    from .tasks.kubeflow import RestartPolicy as RestartPolicy
    from .tasks.kubeflow import RunPolicy as RunPolicy
    from .tasks.kubeflow import Worker as Worker
    from .tasks.local_job import JobFailed as JobFailed
    from .tasks.pytorch import Master as Master
    from .tasks.pytorch import PyTorch as PyTorch
    from .tasks.safe_horovod import SafeHorovod as SafeHorovod

# Names load on first use, because a pod's agent imports this package and must not wait for flytekit.
_HOMES = {
    "CleanPodPolicy": "tasks.kubeflow",
    "ElasticTorch": "tasks.elastic_torch",
    "Guarded": "tasks.guarded",
    "HorovodJob": "tasks.horovod_job",
    "JobFailed": "tasks.local_job",
    "Launcher": "tasks.kubeflow",
    "Master": "tasks.pytorch",
    "PyTorch": "tasks.pytorch",
    "RestartPolicy": "tasks.kubeflow",
    "RunPolicy": "tasks.kubeflow",
    "SafeHorovod": "tasks.safe_horovod",
    "Timeouts": "settings.timeouts",
    "Worker": "tasks.kubeflow",
    "multigpu_flyte2_image": "tasks.flyte2_image",
    "multigpu_image": "tasks.image",
    "run_module": "scripts.running",
    "run_script": "scripts.running",
    "slow_section": "sections",
}

if not TYPE_CHECKING:
    __all__ = sorted([*_HOMES, "checkpoints"])

    def __getattr__(name: str) -> Any:
        if name == "checkpoints":
            return importlib.import_module(f"{__name__}.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})

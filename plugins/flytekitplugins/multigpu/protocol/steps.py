"""What a pod can be doing."""

from __future__ import annotations

from enum import Enum


class Step(str, Enum):
    """The values are shown to users, and stored reports hold them as the names of phases."""

    STARTING = "starting"
    FETCHING_CODE = "fetching the code"
    INSTALLING_PACKAGES = "installing runtime packages"
    IMPORTING = "importing libraries"
    COUNTING_GPUS = "counting GPUs"
    CHECKING = "running its health checks"
    READY = "ready"
    RUNNING = "running its ranks"
    STORING_FILES = "storing the task's files"

    def __str__(self) -> str:
        return self.value

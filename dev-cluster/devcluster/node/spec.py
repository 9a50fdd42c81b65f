"""What a pod is to be, and what a test wants to happen to it."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

RestartPolicy = Literal["Never", "OnFailure", "Always"]


@dataclasses.dataclass(frozen=True)
class Volume:
    mount_path: str
    host_path: Path | None = None  # None for an emptyDir
    read_only: bool = False


@dataclasses.dataclass(frozen=True)
class PodSpec:
    command: tuple[str, ...]
    args: tuple[str, ...]
    env: Mapping[str, str] = dataclasses.field(repr=False)
    field_env: Mapping[str, str] = dataclasses.field(default_factory=dict)  # variable -> downward API path
    limits: Mapping[str, str] = dataclasses.field(default_factory=dict)
    volumes: tuple[Volume, ...] = ()
    shm_size: str = "64m"
    grace_period: float = 30
    restart_policy: RestartPolicy = "Never"
    namespace: str = "default"
    hostname: str = ""  # the pod's name, unless given
    subdomain: str = ""
    uid: int | None = None


@dataclasses.dataclass(frozen=True)
class PodPlan:
    """Departures from a healthy pod that starts at once."""

    delay: float = 0.0
    hold: bool = False  # wait for `Pod.release`
    env: Mapping[str, str] = dataclasses.field(default_factory=dict)
    interface: str = "eth0"
    decoy_bridge: bool = False
    dns: bool = True  # False: wait for `Pod.publish_dns`
    own_name_is_loopback: bool = False
    uid: int | None = None
    shm_size: int | str | None = None  # bytes, or a size such as "1m"
    prepare: Callable[[Any], object] | None = None  # given the pod before each run of its container

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[\w.-]{1,15}", self.interface):
            raise ValueError(f"{self.interface!r} is no interface name: use at most 15 letters, digits, '.' or '-'.")

    def settings_that_need_isolation(self) -> list[str]:
        names = ["interface", "decoy_bridge", "dns", "own_name_is_loopback", "uid", "shm_size"]
        return [name for name in names if getattr(self, name) != getattr(PodPlan, name)]

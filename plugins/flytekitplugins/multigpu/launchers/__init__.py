"""Thin launchers under the one supervisor."""

from __future__ import annotations

from ..agent.launcher import RankLauncher
from .horovod import HorovodLauncher
from .single import SingleLauncher
from .torch import TorchLauncher

LAUNCHERS: dict[str, RankLauncher] = {
    "horovod": HorovodLauncher(),
    "torch": TorchLauncher(),
    "single": SingleLauncher(),
}

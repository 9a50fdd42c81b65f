"""Builds Horovod's last release against the installed torch."""

from .errors import HorovodBuildError
from .install import Outcome, install_horovod

__all__ = ["HorovodBuildError", "Outcome", "install_horovod"]

"""Fetches, verifies, caches and unpacks the code bundle of a fast-registered task.

The agent imports this package, so nothing here may import flytekit, fsspec or torch at module level.
"""

from .errors import BundleError
from .fast_execute import FastExecute
from .installer import Installed, install
from .settings import VARIABLES

__all__ = ["VARIABLES", "BundleError", "FastExecute", "Installed", "install"]

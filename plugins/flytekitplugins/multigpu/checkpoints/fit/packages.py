"""Lightning is published under two names, each with classes of its own."""

from __future__ import annotations

import importlib
from typing import Any

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")


def module_of(trainer: object, name: str) -> Any:
    """From the package of this Trainer."""
    modules = (kind.__module__ for kind in type(trainer).__mro__)
    package = next(package for module in modules for package in _PACKAGES if module.startswith(f"{package}."))
    return importlib.import_module(f"{package}.{name}")

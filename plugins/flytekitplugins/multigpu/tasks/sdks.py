"""Makes the configs known to each SDK when the program imports it, and never imports one unasked."""

from __future__ import annotations

import importlib
from types import ModuleType

import wrapt


def offer_to_flytekit() -> None:
    wrapt.register_post_import_hook(lambda _: importlib.import_module(f"{__package__}.supervised"), "flytekit")


def offer_to_flyte2(config: type) -> None:
    """It looks a plugin up by the config's exact type."""

    def register(flyte: ModuleType) -> None:
        if hasattr(flyte, "TaskEnvironment"):  # Projects on Flyte 1 have packages of that name.
            importlib.import_module(f"{__package__}.flyte2.template").register(config)

    wrapt.register_post_import_hook(register, "flyte")

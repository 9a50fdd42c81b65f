"""Horovod's extension was built for the torch that is installed."""

from __future__ import annotations

import importlib
import importlib.util
import json
from pathlib import Path

from ...system.wording import describe_error
from ..core.messages import Finding
from .base import Context, failed, passed, skipped, warned

_REMEDY = "run `flyte-multigpu install-horovod` in the image, after the last step that installs torch."


def check(context: Context) -> Finding:
    package = importlib.util.find_spec("horovod")
    if package is None or package.origin is None or importlib.util.find_spec("torch") is None:
        return skipped("Horovod and torch are not both installed")
    built_for = json.loads(Path(package.origin).with_name("metadata.json").read_text()).get("pytorch")
    if built_for is None:
        return skipped("Horovod was built without torch")
    import torch

    versions = f"Horovod was built for torch {built_for}, and torch {torch.__version__} is installed"
    try:
        importlib.import_module("horovod.torch.mpi_lib_v2")
    except Exception as error:
        return failed(
            f"its torch extension does not load. {versions}\n{describe_error(error.__cause__ or error)}", _REMEDY
        )
    if built_for != str(torch.__version__):
        return warned(versions, _REMEDY)
    nccl = importlib.import_module("horovod.torch").nccl_built()
    return passed(f"built for torch {built_for}", {"nccl": float(bool(nccl))})

"""Tensor, module and checkpoint inputs, which flytekit would load onto GPU 0 in every rank."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any

import wrapt

_TRANSFORMERS = {
    "flytekit.extras.pytorch.native": "PyTorchTypeTransformer",
    "flytekit.extras.pytorch.checkpoint": "PyTorchCheckpointTransformer",
}


def install(sharing: Callable[[str], AbstractContextManager[None]]) -> None:
    """`sharing` is entered with the input's address while flytekit downloads it."""
    local_rank = int(os.environ.get("LOCAL_RANK") or os.environ.get("HOROVOD_LOCAL_RANK") or 0)

    def convert(original: Any, _: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        blob = getattr((kwargs.get("lv") or args[1]).scalar, "blob", None)
        with sharing(getattr(blob, "uri", "")):
            return original(*args, **kwargs)

    def hook(module: ModuleType) -> None:
        vars(module)["torch"] = _TorchOfRank(module.torch, local_rank)
        wrapt.wrap_function_wrapper(module, f"{_TRANSFORMERS[module.__name__]}.to_python_value", convert)

    for name in _TRANSFORMERS:
        wrapt.register_post_import_hook(hook, name)


class _TorchOfRank:
    """Stands for torch in flytekit's transformers."""

    def __init__(self, torch: Any, local_rank: int) -> None:
        self._torch = torch
        self._local_rank = local_rank

    def __getattr__(self, name: str) -> Any:
        return getattr(self._torch, name)

    def load(self, file: str, map_location: Any = None, **options: Any) -> Any:
        if map_location == "cuda:0":
            map_location = f"cuda:{self._local_rank % self._torch.cuda.device_count()}"
        value = self._torch.load(file, map_location=map_location, **options)
        os.unlink(file)  # Nothing refers to flytekit's temporary copy, of which each rank has one.
        return value

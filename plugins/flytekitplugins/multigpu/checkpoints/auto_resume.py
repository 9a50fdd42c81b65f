"""In a rank: has the Trainer and Lightning saved and resumed, when the task's code imports and calls them."""

from __future__ import annotations

import contextlib
import functools
import importlib
from typing import Any

import wrapt

from .. import supervisor
from ..protocol.rank_messages import RankAssignment
from .rank import session
from .rank.training import own_files

# The module, its Trainer's method, and the module of ours whose `run` takes that call.
_ENTRIES = (
    ("transformers.trainer", "train", "trainer.automatic"),
    ("lightning.pytorch.trainer.trainer", "fit", "fit.automatic"),
    ("pytorch_lightning.trainer.trainer", "fit", "fit.automatic"),
)


def install(assignment: RankAssignment) -> None:
    if not (assignment.auto_resume and assignment.has_checkpoints) or supervisor.is_guard():
        return
    for module, method, home in _ENTRIES:
        wrapt.register_post_import_hook(functools.partial(_hook, method, home), module)
    # The code may look for its checkpoints before anything else. A training meets the same error, and reports it.
    with contextlib.suppress(Exception):
        own_files.find(session.current())


def _hook(method: str, home: str, module: Any) -> None:
    def call(original: Any, trainer: Any, args: Any, kwargs: Any) -> Any:
        if not session.serves_this_process():  # A child of the rank.
            return original(*args, **kwargs)
        return importlib.import_module(f"{__package__}.{home}").run(original, trainer, args, kwargs)

    wrapt.wrap_function_wrapper(module.Trainer, method, call)

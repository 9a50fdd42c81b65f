"""What the Trainer of Transformers leaves undone when it resumes."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
from collections import defaultdict
from pathlib import Path
from typing import Any

from transformers import TrainerState
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from .. import latest
from ..rank import single_use
from ..rank.interception import intercepted

# Two levels down, or the Trainer would take the best checkpoint for a further adapter.
ADDITIONS = Path("multigpu")
BEST = ADDITIONS / "best"
MARK = ADDITIONS / "stored"


def complete(trainer: Any, checkpoint: Path, hooks: contextlib.ExitStack) -> int | None:
    """When training begins. Returns the step of the best checkpoint, if that was put back in `output_dir`."""
    args, state, stored = trainer.args, trainer.state, state_in(checkpoint)
    # Earlier releases left no mark.
    if stored is None or not ((checkpoint / MARK).exists() or checkpoint == latest()):
        return None
    single_use.refuse_second_trainer(trainer, checkpoint)
    if skip_if_finished(trainer, stored, hooks):
        _put_back(trainer, checkpoint, state.global_step)
    elif args.save_only_model and not (checkpoint / "scheduler.pt").exists():
        raise RuntimeError(
            f"The checkpoint of step {state.global_step} has no optimizer, so training would go on with a new one and "
            "a new schedule. Turn off save_only_model, and start a new execution"
        )
    best = None
    for folder in (checkpoint, checkpoint / BEST):
        if (found := state_in(folder)) and found.global_step == state.best_global_step:
            state.best_model_checkpoint, best = _put_back(trainer, folder, found.global_step), found.global_step
    trainer.accelerator.wait_for_everyone()
    return best


def skip_if_finished(trainer: Any, stored: Any, hooks: contextlib.ExitStack) -> bool:
    """Whether the training had stopped early, or has reached `max_steps`. It then makes no further step."""
    state, control = trainer.state, stored.stateful_callbacks.get("TrainerControl", {}).get("args", {})
    has_stopped_early = control.get("should_training_stop") and stored.global_step < stored.max_steps
    is_finished = bool(has_stopped_early or state.global_step >= state.max_steps)
    if is_finished and (state.global_step < state.max_steps or not float(state.epoch).is_integer()):
        # The Trainer looks at whether to stop only after a further step.
        hooks.enter_context(
            intercepted(trainer, "_run_epoch", lambda *_, **__: setattr(trainer.control, "should_training_stop", True))
        )
    return is_finished


def restore_callbacks(trainer: Any, checkpoint: Path) -> None:
    """Such as the count of EarlyStoppingCallback, which the Trainer stores but by default does not read."""
    if not (checkpoint / MARK).exists() or (stored := state_in(checkpoint)) is None:
        return
    by_name = defaultdict(list)
    for callback in trainer.callback_handler.callbacks:
        if isinstance(callback, ExportableState):
            by_name[type(callback).__name__].append(callback)
    for name, callbacks in by_name.items():
        states = stored.stateful_callbacks.get(name, [])
        newest = states[-len(callbacks) :] if isinstance(states, list) else [states]
        for callback, state in zip(callbacks, newest, strict=False):
            for attribute, value in state.get("attributes", {}).items():
                setattr(callback, attribute, value)


def state_in(folder: Path) -> Any:
    file = folder / "trainer_state.json"
    return TrainerState.load_from_json(str(file)) if file.is_file() else None


def _put_back(trainer: Any, source: Path, step: int) -> str:
    """To where an undisturbed run has it. Pods that share `output_dir` do this side by side."""
    target = os.path.join(trainer.args.output_dir, f"{PREFIX_CHECKPOINT_DIR}-{step}")
    if trainer.args.local_process_index == 0:
        shutil.copytree(
            source,
            target,
            ignore=lambda folder, _: [ADDITIONS.name] if Path(folder) == source else [],
            copy_function=_replace,
            dirs_exist_ok=True,
        )
    return target


def _replace(source: str, target: str) -> None:
    os.replace(shutil.copy(source, f"{target}.{secrets.token_hex(8)}"), target)

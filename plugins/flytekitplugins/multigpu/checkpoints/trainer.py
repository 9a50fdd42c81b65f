"""Checkpoints for the Trainer of Transformers."""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from transformers import TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from . import latest, save, scratch_dir
from .sigterm import Notice

# Two levels down, or the Trainer would take it for a further adapter of the checkpoint.
_BEST = Path("multigpu", "best")


class TrainerCallback(transformers.TrainerCallback):
    """Stores each checkpoint that the Trainer writes, and makes it write one on SIGTERM.

    Resume with `trainer.train(resume_from_checkpoint=checkpoints.latest())`.
    """

    def __init__(self) -> None:
        self._sigterm = Notice()
        self._stopping = False

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._stopping = False
        self._sigterm.open()
        if args.load_best_model_at_end and state.best_global_step and (best := _resumed_best(state)):
            state.best_model_checkpoint = str(best)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._stopping = _on_any_rank(self._sigterm.received, args.device)
        if self._stopping:
            control.should_save, control.should_evaluate = True, False

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        # Also a barrier: on a disk that pods share, every rank must have finished writing.
        stopping = _on_any_rank(self._stopping, args.device)
        folder = Path(args.output_dir or ".", f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}").absolute()
        save(_with_best(folder, args, state) if args.load_best_model_at_end else folder, step=state.global_step)
        if args.local_process_index == 0 and not args.should_save and folder.is_relative_to(scratch_dir()):
            _rotate(folder.parent, args.save_total_limit, state)
        if stopping:
            self._sigterm.close(pass_on=False)
            raise SystemExit(143)

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._sigterm.close(pass_on=True)


def _with_best(folder: Path, args: TrainingArguments, state: TrainerState) -> Path:
    """Links to the checkpoint's files, and to an older checkpoint that is the best."""
    links = scratch_dir() / "trainer-checkpoint"
    if args.local_process_index != 0:
        return links
    shutil.rmtree(links, ignore_errors=True)
    (links / _BEST).parent.mkdir(parents=True)
    for entry in folder.glob("*"):
        (links / entry.name).symlink_to(entry)
    if state.best_model_checkpoint and state.best_global_step != state.global_step:
        best = Path(state.best_model_checkpoint).absolute()
        # Every pod has the whole of one that was resumed.
        if best.parent == folder.parent or args.process_index == 0:
            (links / _BEST).symlink_to(best)
    return links


def _resumed_best(state: TrainerState) -> Path | None:
    """The Trainer knows only its path on the pod that wrote it."""
    resumed = latest()
    if resumed is None:
        return None
    for folder in (resumed, resumed / _BEST):
        stored = folder / "trainer_state.json"
        if stored.is_file() and TrainerState.load_from_json(str(stored)).global_step == state.best_global_step:
            return folder
    return None


def _rotate(output: Path, limit: int | None, state: TrainerState) -> None:
    """The Trainer deletes old checkpoints only on the first pod."""
    steps = {path.name.rpartition("-")[2]: path for path in output.glob(f"{PREFIX_CHECKPOINT_DIR}-*")}
    for step in sorted(filter(str.isdecimal, steps), key=int)[: -limit if limit else 0]:
        if int(step) != state.best_global_step:
            shutil.rmtree(steps[step], ignore_errors=True)


def _on_any_rank(flag: bool, device: torch.device) -> bool:
    """The signal finds ranks at different steps, and they must all stop at the same one."""
    if not (dist.is_available() and dist.is_initialized()):
        return flag
    count = torch.tensor([int(flag)], device=device)
    dist.all_reduce(count)
    return bool(count.item())

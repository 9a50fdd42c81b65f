"""Checkpoints for the Trainer of Transformers."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from transformers import TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from . import save
from .sigterm import Notice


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

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._stopping = _on_any_rank(self._sigterm.received, args.device)
        if self._stopping:
            control.should_save, control.should_evaluate = True, False

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        # Also a barrier: on a disk that pods share, every rank must have finished writing.
        stopping = _on_any_rank(self._stopping, args.device)
        save(Path(args.output_dir or ".", f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}"), step=state.global_step)
        if stopping:
            self._sigterm.close(pass_on=False)
            raise SystemExit(143)

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._sigterm.close(pass_on=True)


def _on_any_rank(flag: bool, device: torch.device) -> bool:
    """The signal finds ranks at different steps, and they must all stop at the same one."""
    if not (dist.is_available() and dist.is_initialized()):
        return flag
    count = torch.tensor([int(flag)], device=device)
    dist.all_reduce(count)
    return bool(count.item())

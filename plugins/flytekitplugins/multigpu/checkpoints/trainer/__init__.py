"""Checkpoints for the Trainer of Transformers."""

from __future__ import annotations

from typing import Any

import transformers
from transformers import TrainerControl, TrainerState, TrainingArguments

from .run import Run


class TrainerCallback(transformers.TrainerCallback):
    """Stores each checkpoint that the Trainer writes, and makes it write one on SIGTERM.

    Resume with `trainer.train(resume_from_checkpoint=checkpoints.latest())`.
    """

    _run: Run | None = None  # Not in `__init__`, which a pickle of the first release does not run.

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self._run:
            self._run.close()
        # A search starts anew after a restart, and a trial's checkpoint must not pass for that of the final training.
        self._run = None if state.is_hyper_param_search else Run()

    def on_epoch_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self._run:
            self._run.epoch_begins()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self._run:
            self._run.step_ended(control)

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self._run:
            self._run.epoch_ended(control)

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self._run:
            self._run.saved(control)

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        run, self._run = self._run, None
        if run:
            run.finished()

"""Checkpoints for Lightning."""

from __future__ import annotations

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.utilities.exceptions import SIGTERMException

from . import save, scratch_dir
from .sigterm import Notice


class _AfterEpoch(Checkpoint):
    """Only a `Checkpoint` runs after the module's own `on_train_epoch_end`, which a resume does not repeat.

    It is there only while training runs, since a Trainer with `enable_checkpointing=False` refuses to be given one.
    """

    def __init__(self, save: Callable[[Trainer], None]) -> None:
        self._save = save

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save(trainer)


class LightningCallback(Callback):
    """Saves after every epoch, every `every_n_steps` optimizer steps if that is given, and on SIGTERM.

    Resume with `trainer.fit(model, ckpt_path=checkpoints.latest())`.
    """

    def __init__(self, every_n_steps: int | None = None) -> None:
        if every_n_steps is not None and (type(every_n_steps) is not int or every_n_steps < 1):
            raise ValueError(f"every_n_steps must be a whole number from 1 up, or None, not {every_n_steps!r}")
        self._every_n_steps = every_n_steps
        self._step = 0
        self._sigterm = Notice()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._step = trainer.global_step
        # In place of Lightning's handler, which starts a collective wherever the signal happens to find the rank.
        self._sigterm.open()
        trainer.callbacks = [*trainer.callbacks, _AfterEpoch(self._save)]  # type: ignore[attr-defined]

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any, **kwargs: Any) -> None:
        before, self._step = self._step, trainer.global_step
        if self._step == before:  # Gradients that are still being accumulated are in no checkpoint.
            return
        stopping = trainer.strategy.reduce_boolean_decision(self._sigterm.received, all=False)
        every = self._every_n_steps
        is_due = every is not None and self._step // every > before // every
        if stopping or (is_due and not trainer.is_last_batch):
            self._save(trainer)
        if stopping:
            raise SIGTERMException(143)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._withdraw(trainer)
        if trainer.strategy.reduce_boolean_decision(self._sigterm.received, all=False):
            raise SIGTERMException(143)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._withdraw(trainer)

    def _withdraw(self, trainer: Trainer) -> None:
        self._sigterm.close(pass_on=False)
        trainer.callbacks = [c for c in trainer.callbacks if not isinstance(c, _AfterEpoch)]  # type: ignore[attr-defined]

    def _save(self, trainer: Trainer) -> None:
        # Sharded strategies write to rank 0's path on every pod, whatever path the other ranks give.
        folder = Path(trainer.strategy.broadcast(str(scratch_dir() / "lightning-checkpoint")))
        path = folder / f"step-{trainer.global_step}.ckpt"
        trainer.save_checkpoint(path)
        save(path, step=trainer.global_step)
        trainer.strategy.barrier()  # Pods may share the disk.
        if trainer.local_rank == 0:
            shutil.rmtree(folder, ignore_errors=True)
        trainer.strategy.barrier()

"""Checkpoints for Lightning."""

from __future__ import annotations

import shutil
from pathlib import Path

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.utilities.exceptions import SIGTERMException

from .. import save, scratch_dir
from ..fit import models
from ..fit.fit import Fit, FitHooks
from ..rank import single_use
from ..rank.sigterm import StopRequest
from ..rank.training.finite import Weights
from ..rank.training.peers import Peers


class LightningCallback(FitHooks, Callback):
    """Saves after every epoch, every `every_n_steps` optimizer steps if that is given, and on SIGTERM.

    Resume with `trainer.fit(model, ckpt_path=checkpoints.latest())`.
    """

    def __init__(self, every_n_steps: int | None = None) -> None:
        if every_n_steps is not None and (type(every_n_steps) is not int or every_n_steps < 1):
            raise ValueError(f"every_n_steps must be a whole number from 1 up, or None, not {every_n_steps!r}")
        self._every_n_steps = every_n_steps

    def _new_fit(self, trainer: Trainer) -> Fit:
        return _StoredFit(trainer, self, self._every_n_steps)


class _StoredFit(Fit):
    def __init__(self, trainer: Trainer, callback: Callback, every_n_steps: int | None) -> None:
        super().__init__(trainer, callback)
        self._every_n_steps = every_n_steps
        self._sigterm = StopRequest(self._users_handlers, lambda: self._is_training)
        self._weights = Weights(())

    def start(self) -> None:
        self._weights = Weights([self._trainer.lightning_module])
        self._sigterm.listen()
        super().start()

    def close(self) -> None:
        self._sigterm.close()
        super().close()

    def _restore_model(self, name: str, target: Path, original: Path) -> None:
        models.extract(self._trainer, Path(str(self._trainer.ckpt_path)), name, target, original)

    def _resuming(self) -> None:
        single_use.refuse_second_trainer(self._trainer, str(self._trainer.ckpt_path))

    def _step_ended(self, before: int, step: int) -> None:
        stopping, every = self._is_told_to_stop(), self._every_n_steps
        is_due = every is not None and step // every > before // every
        # The end of an epoch saves anyway.
        if (stopping or is_due) and not self._trainer.fit_loop.epoch_loop.done:
            self._save(mid_epoch=True, stopping=stopping)

    def _epoch_ended(self) -> None:
        self._save(mid_epoch=False, stopping=self._is_told_to_stop())

    def _loop_ended(self) -> None:
        if self._has_resumed:
            single_use.note_finished(self._trainer, str(self._trainer.ckpt_path))
        stopping = self._is_training and self._is_told_to_stop()
        self._is_training = False
        self._sigterm.close()
        if stopping:
            raise self._sigterm.exception(SIGTERMException(143))

    def _is_told_to_stop(self) -> bool:
        self._sigterm.listen()
        return self._trainer.strategy.reduce_boolean_decision(self._sigterm.received, all=False)

    def _save(self, *, mid_epoch: bool, stopping: bool) -> None:
        trainer, peers = self._trainer, Peers(self._trainer.strategy.root_device)
        self._weights.require_finite(trainer.global_step, peers.gather(self._weights.spoilt()))
        # Sharded strategies write to rank 0's path on every pod, whatever path the other ranks give.
        folder = Path(trainer.strategy.broadcast(str(scratch_dir() / "lightning-checkpoint")))
        path = folder / f"step-{trainer.global_step}.ckpt"
        listing = self._write(path, peers, self._position.dump(mid_epoch=mid_epoch))
        trainer.strategy.barrier()
        models.enclose(trainer, listing, path)
        trainer.strategy.barrier()  # Pods may share the disk.
        save(path, step=trainer.global_step)
        trainer.strategy.barrier()
        if trainer.local_rank == 0:
            shutil.rmtree(folder, ignore_errors=True)
        trainer.strategy.barrier()
        if stopping:
            raise self._sigterm.exception(SIGTERMException(143))

"""Checkpoints for Lightning."""

from __future__ import annotations

import contextlib
import functools
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins.io import AsyncCheckpointIO
from lightning.pytorch.utilities.exceptions import SIGTERMException

from .. import save, scratch_dir
from ..rank import single_use
from ..rank.interception import intercepted
from ..rank.sigterm import StopRequest
from . import models
from .position import Position

_KEY = "flyte_multigpu"


class LightningCallback(Callback):
    """Saves after every epoch, every `every_n_steps` optimizer steps if that is given, and on SIGTERM.

    Resume with `trainer.fit(model, ckpt_path=checkpoints.latest())`.
    """

    _fit: _Fit | None = None  # Not in `__init__`, which a pickle of the first release does not run.

    def __init__(self, every_n_steps: int | None = None) -> None:
        if every_n_steps is not None and (type(every_n_steps) is not int or every_n_steps < 1):
            raise ValueError(f"every_n_steps must be a whole number from 1 up, or None, not {every_n_steps!r}")
        self._every_n_steps = every_n_steps

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self._end()
            self._fit = _Fit(trainer, self, self._every_n_steps)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._fit and _KEY in checkpoint:
            self._fit.resume(checkpoint)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fit:
            self._fit.start()

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._fit and self._fit.addition:
            checkpoint[_KEY] = self._fit.addition

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self._end()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._end()

    def _end(self) -> None:
        if self._fit:
            self._fit.close()
        self._fit = None


class _Fit:
    """One call of `Trainer.fit`.

    It saves between the iterations of Lightning's loops. Every callback hook comes before something that a resume
    would leave out, such as validation or the step of ReduceLROnPlateau.
    """

    def __init__(self, trainer: Trainer, callback: Callback, every_n_steps: int | None) -> None:
        self._trainer, self._callback, self._every_n_steps = trainer, callback, every_n_steps
        self._step = 0
        self._is_training = self._has_resumed = False
        self._sigterm = StopRequest(self._users_handlers, lambda: self._is_training)
        self.addition: dict[str, Any] | None = None
        """For the checkpoint that is being written."""
        self._hooks = contextlib.ExitStack()
        self._position = Position(trainer, self._hooks)
        loop = trainer.fit_loop
        self._hooks.enter_context(intercepted(loop, "run", self._run))
        self._hooks.enter_context(
            intercepted(loop, "on_advance_end", functools.partial(self._after, self._epoch_ended))
        )
        self._hooks.enter_context(
            intercepted(loop.epoch_loop, "on_advance_end", functools.partial(self._after, self._batch_ended))
        )

    def resume(self, checkpoint: dict[str, Any]) -> None:
        trainer, path = self._trainer, str(self._trainer.ckpt_path)
        single_use.refuse_second_trainer(trainer, path)
        self._has_resumed = True
        self._position.load(checkpoint[_KEY]["ranks"], checkpoint)
        models.restore(trainer, checkpoint[_KEY]["models"], checkpoint, Path(path))

    def start(self) -> None:
        self._step, self._is_training = self._trainer.global_step, True
        self._sigterm.listen()
        self._position.training_starts()

    def close(self) -> None:
        self._is_training = False
        self._sigterm.close()
        self._hooks.close()

    def _run(self, run: Callable[[], None]) -> None:
        run()
        if self._callback not in self._trainer.callbacks:  # type: ignore[attr-defined]
            return  # A trial run of the Tuner.
        if self._has_resumed and not self._is_training:
            # Nothing was left to train, and then Lightning leaves out the hooks at the end too.
            self._trainer.fit_loop.on_run_start()
            self._trainer.fit_loop.on_run_end()
        if self._has_resumed:
            single_use.note_finished(self._trainer, str(self._trainer.ckpt_path))
        stopping = self._is_training and self._is_told_to_stop()
        self._is_training = False
        self._sigterm.close()
        if stopping:
            raise self._sigterm.exception(SIGTERMException(143))

    def _after(self, then: Callable[[], None], advance_end: Callable[..., None], *args: Any) -> None:
        advance_end(*args)
        if self._is_training:
            then()

    def _batch_ended(self) -> None:
        self._position.batch_ended()
        before, self._step = self._step, self._trainer.global_step
        # Gradients that are still being accumulated are in no checkpoint, and the end of an epoch saves anyway.
        if self._step != before:
            stopping, every = self._is_told_to_stop(), self._every_n_steps
            is_due = every is not None and self._step // every > before // every
            if (stopping or is_due) and not self._trainer.fit_loop.epoch_loop.done:
                self._save(mid_epoch=True, stopping=stopping)

    def _epoch_ended(self) -> None:
        self._save(mid_epoch=False, stopping=self._is_told_to_stop())

    def _is_told_to_stop(self) -> bool:
        self._sigterm.listen()
        return self._trainer.strategy.reduce_boolean_decision(self._sigterm.received, all=False)

    def _users_handlers(self, handler: Any) -> Iterable[Any]:
        """Lightning's own starts a collective wherever the signal happens to find the rank."""
        handlers = getattr(handler, "signal_handlers", [handler])
        return [each for each in handlers if getattr(each, "__self__", None) is not self._trainer._signal_connector]

    def _save(self, *, mid_epoch: bool, stopping: bool) -> None:
        trainer = self._trainer
        ranks = [self._position.dump(mid_epoch=mid_epoch)] * trainer.world_size
        if trainer.world_size > 1 and dist.is_initialized():
            dist.all_gather_object(ranks, ranks[0])
        # Sharded strategies write to rank 0's path on every pod, whatever path the other ranks give.
        folder = Path(trainer.strategy.broadcast(str(scratch_dir() / "lightning-checkpoint")))
        path = folder / f"step-{trainer.global_step}.ckpt"
        self.addition = {"ranks": ranks, "models": models.listing(trainer)}
        try:
            trainer.save_checkpoint(path)
            _finish_writing(trainer.strategy.checkpoint_io)
            models.enclose(trainer, self.addition["models"], path)
        finally:
            self.addition = None
        trainer.strategy.barrier()  # Pods may share the disk.
        save(path, step=trainer.global_step)
        trainer.strategy.barrier()
        if trainer.local_rank == 0:
            shutil.rmtree(folder, ignore_errors=True)
        trainer.strategy.barrier()
        if stopping:
            raise self._sigterm.exception(SIGTERMException(143))


def _finish_writing(plugin: Any) -> None:
    while plugin is not None:
        if isinstance(plugin, AsyncCheckpointIO) and plugin._executor:
            plugin._executor.submit(lambda: None).result()
            if plugin._error:
                raise plugin._error
        plugin = getattr(plugin, "checkpoint_io", None)

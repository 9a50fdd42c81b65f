"""One call of `Trainer.fit`: the moments at which it can be saved, and what a resume needs beyond Lightning's own."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..rank.interception import intercepted
from ..rank.training.peers import Peers
from . import models
from .packages import module_of
from .position import Position

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer

_KEY = "flyte_multigpu"


class FitHooks:
    """The hooks of a callback that has a Fit for each call."""

    _fit: Fit | None = None  # Not in `__init__`, which a pickle of the first release does not run.

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self._end()
            self._fit = self._new_fit(trainer)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._fit and _KEY in checkpoint:
            self._fit.resume(checkpoint)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fit:
            self._fit.start()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self._end()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._end()

    def _new_fit(self, trainer: Trainer) -> Fit:
        raise NotImplementedError

    def _end(self) -> None:
        if self._fit:
            self._fit.close()
        self._fit = None


class Fit:
    """A subclass saves between the iterations of Lightning's loops.

    Every callback hook comes before something that a resume would leave out, such as validation or the step of
    ReduceLROnPlateau.
    """

    def __init__(self, trainer: Trainer, callback: object) -> None:
        self._trainer, self._callback = trainer, callback
        self._step = 0
        self._is_training = self._has_resumed = False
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
        self._resuming()
        self._has_resumed = True
        warnings.filterwarnings("ignore", ".*your dataloader is not resumable")  # Position sees to that.
        self._position.load(checkpoint[_KEY]["ranks"], checkpoint)
        models.restore(self._trainer, checkpoint[_KEY]["models"], checkpoint, self._restore_model)

    def start(self) -> None:
        self._step, self._is_training = self._trainer.global_step, True
        self._position.training_starts()

    def close(self) -> None:
        self._is_training = False
        self._hooks.close()

    def _resuming(self) -> None:
        pass

    def _restore_model(self, name: str, target: Path, original: Path) -> None:
        """One of ModelCheckpoint's files."""
        raise NotImplementedError

    def _step_ended(self, before: int, step: int) -> None:
        raise NotImplementedError

    def _epoch_ended(self) -> None:
        raise NotImplementedError

    def _loop_ended(self) -> None:
        pass

    def _write(self, path: Path, peers: Peers, position: dict[str, Any]) -> dict[str, Any]:
        """Returns the listing of ModelCheckpoint's files. It does not wait for the other ranks."""
        trainer = self._trainer
        ranks = peers.gather(position)
        listing = peers.broadcast(models.listing(trainer), 0)
        checkpoint = trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
        trainer.strategy.save_checkpoint({**checkpoint, _KEY: {"ranks": ranks, "models": listing}}, path)
        self._finish_writing()
        return listing

    def _finish_writing(self) -> None:
        plugin: Any = self._trainer.strategy.checkpoint_io
        while plugin is not None:
            if isinstance(plugin, module_of(self._trainer, "plugins.io").AsyncCheckpointIO) and plugin._executor:
                plugin._executor.submit(lambda: None).result()
                if plugin._error:
                    raise plugin._error
            plugin = getattr(plugin, "checkpoint_io", None)

    def _users_handlers(self, handler: Any) -> Iterable[Any]:
        """Lightning's own starts a collective wherever the signal happens to find the rank."""
        handlers = getattr(handler, "signal_handlers", [handler])
        return [each for each in handlers if getattr(each, "__self__", None) is not self._trainer._signal_connector]

    def _run(self, run: Callable[[], None]) -> None:
        run()
        if self._callback not in self._trainer.callbacks:  # type: ignore[attr-defined]
            return  # A trial run of the Tuner.
        if self._has_resumed and not self._is_training:
            # Nothing was left to train, and then Lightning leaves out the hooks at the end too.
            self._trainer.fit_loop.on_run_start()
            self._position.nothing_is_left()
            self._trainer.fit_loop.on_run_end()
        self._loop_ended()

    def _after(self, then: Callable[[], None], advance_end: Callable[..., None], *args: Any) -> None:
        advance_end(*args)
        if self._is_training:
            then()

    def _batch_ended(self) -> None:
        self._position.batch_ended()
        before, self._step = self._step, self._trainer.global_step
        if self._step != before:  # Gradients that are still being accumulated are in no checkpoint.
            self._step_ended(before, self._step)

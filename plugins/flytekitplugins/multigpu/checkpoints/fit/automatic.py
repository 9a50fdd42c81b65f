"""`auto_resume` for Lightning."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ..rank.interception import intercepted
from ..rank.training import leaving_alone, own_files
from ..rank.training.identity import Identity
from ..rank.training.peers import Peers
from ..rank.training.training import Training
from . import models
from .fit import Fit, FitHooks
from .packages import module_of

_FILE = "state.ckpt"
_PLACES = "own-files.json"
_METHODS = ("_load_combined_loader_states", "on_iteration_done")


def run(fit: Callable[..., Any], trainer: Any, args: Any, kwargs: Any) -> Any:
    kinds = module_of(trainer, "callbacks")
    finders = [each for each in trainer.callbacks if isinstance(each, kinds.LearningRateFinder | kinds.BatchSizeFinder)]
    is_trial = trainer.fast_dev_run or any(finder._early_exit for finder in finders)
    if is_trial or any(isinstance(each, FitHooks) for each in trainer.callbacks):
        return fit(*args, **kwargs)
    unsupported = f"how to repeat {type(finders[0]).__name__}" if finders else None
    if not all(hasattr(trainer.fit_loop, name) for name in _METHODS):
        unsupported = f"Lightning {module_of(trainer, '__version__').version}"
    if leaving_alone.applies("fit", trainer.num_devices * trainer.num_nodes, unsupported):
        return fit(*args, **kwargs)
    model = args[0] if args else kwargs.get("model")
    numbers = {name: value for name, value in getattr(model, "hparams", {}).items() if isinstance(value, int | float)}
    callback = _callback_class(kinds.Callback)(Identity("lightning", numbers))
    trainer.callbacks.insert(0, callback)
    try:
        return fit(*args, **kwargs)
    finally:
        callback._end()
        trainer.callbacks = [each for each in trainer.callbacks if each is not callback]


class _Hooks(FitHooks):
    def __init__(self, identity: Identity) -> None:
        self._identity = identity

    def _new_fit(self, trainer: Any) -> Fit:
        return _Fit(trainer, self, self._identity)


@functools.cache
def _callback_class(base: type) -> Any:
    return type("AutoResume", (_Hooks, base), {})


class _Fit(Fit):
    def __init__(self, trainer: Any, callback: object, identity: Identity) -> None:
        super().__init__(trainer, callback)
        self._training = Training(identity, Peers(trainer.strategy.root_device), self._users_handlers)
        self._hooks.callback(self._training.close)
        self._last_saves: dict[str, list[Any]] = {}
        self._moved: dict[str, str] = {}
        """Where ModelCheckpoint's files are on this pod, by where they were on the one that saved them."""
        connector = trainer._checkpoint_connector
        self._hooks.enter_context(intercepted(connector, "_restore_modules_and_callbacks", self._restore))
        self._hooks.enter_context(intercepted(trainer.fit_loop, "on_run_end", self._before_last_hooks))

    def start(self) -> None:
        super().start()
        self._last_saves = models.last_saves(self._trainer)
        self._training.begin([self._trainer.lightning_module])

    def _restore(self, restore: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """The ranks have met by now. A snapshot is further on than a `ckpt_path` from which its training began."""
        if (snapshot := self._training.resume()) is None:
            return restore(*args, **kwargs)
        snapshot.fetch()
        self._moved = own_files.read_places(snapshot.folder / _PLACES)
        with self._own_path(path := snapshot.folder / _FILE):
            restore(str(path), weights_only=False)

    def _restore_model(self, name: str, target: Path, original: Path) -> None:
        """Its file has been put back where it was, and the logger may have chosen a new folder since."""
        source = Path(self._moved.get(str(original), original))
        if self._trainer.local_rank == 0 and source.is_dir() and source != target.absolute():
            shutil.copytree(source, target, dirs_exist_ok=True)
        elif self._trainer.is_global_zero and source.is_file() and source != target.absolute():
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, target)

    def _step_ended(self, before: int, step: int) -> None:
        self._offer(mid_epoch=True, can_save=not self._trainer.fit_loop.epoch_loop.done)

    def _epoch_ended(self) -> None:
        self._offer(mid_epoch=False, can_save=True)

    def _offer(self, *, mid_epoch: bool, can_save: bool) -> None:
        if (last_saves := models.last_saves(self._trainer)) != self._last_saves:
            self._last_saves = last_saves
            self._finish_writing()
            if paths := models.listing(self._trainer)["paths"]:
                self._training.own_files_changed(paths)
        write = functools.partial(self._write_snapshot, mid_epoch=mid_epoch)
        self._training.step_ended(self._trainer.global_step, write, can_save=can_save)

    def _before_last_hooks(self, run_end: Callable[[], None]) -> None:
        if self._is_training:
            self._training.finish(self._trainer.global_step, functools.partial(self._write_snapshot, mid_epoch=False))
        run_end()

    def _write_snapshot(self, folder: Path, *, mid_epoch: bool) -> None:
        with self._training.peers.before_gather():
            position = self._position.dump(mid_epoch=mid_epoch)
        with self._own_path(folder / _FILE):
            listing = self._write(folder / _FILE, self._training.peers, position)
        if self._trainer.is_global_zero:
            own_files.write_places(folder / _PLACES, listing["paths"])

    @contextlib.contextmanager
    def _own_path(self, path: Path) -> Iterator[None]:
        """Sharded strategies would use rank 0's path on every pod."""

        def broadcast(send: Callable[..., Any], value: Any, *args: Any, **kwargs: Any) -> Any:
            is_path = isinstance(value, str | Path) and os.fspath(value) == str(path)
            return value if is_path else send(value, *args, **kwargs)

        with intercepted(self._trainer.strategy, "broadcast", broadcast):
            yield

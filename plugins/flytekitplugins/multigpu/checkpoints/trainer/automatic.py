"""`auto_resume` for the Trainer of Transformers."""

from __future__ import annotations

import contextlib
import copy
import inspect
import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import transformers
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint

from ..core.trainings import note_unsettled
from ..rank.interception import intercepted
from ..rank.training import leaving_alone, local, own_files
from ..rank.training.identity import Identity
from ..rank.training.peers import Peers
from ..rank.training.training import Training
from . import TrainerCallback, place, resuming, weights
from .batches import Prefetch
from .resuming import ADDITIONS
from .run import users_handlers, write_training_state

_STATE = "trainer_state.json"
_BASE = ADDITIONS / "base"
"""In a snapshot that holds only what the user's checkpoint of its step lacks. It has that one's path in the store."""
_PLACES = ADDITIONS / "own-files.json"
_METHODS = (
    *("_init_training_state", "_prepare_for_training", "_run_epoch", "_finalize_training"),
    *("_maybe_log_save_evaluate", "_save_checkpoint", "_load_rng_state"),
)
_COUNTS = ("_total_loss_scalar", "_globalstep_last_logged", "_initial_global_step")


def run(train: Callable[..., Any], trainer: Any, args: Any, kwargs: Any) -> Any:
    call = inspect.signature(train).bind(*args, **kwargs)
    callbacks, arguments = trainer.callback_handler.callbacks, trainer.args
    if call.arguments.get("trial") is not None or any(isinstance(each, TrainerCallback | _Run) for each in callbacks):
        return train(*args, **kwargs)
    lacking = [name for name in _METHODS if not hasattr(trainer, name)]
    if leaving_alone.applies("Trainer", arguments.world_size, lacking and f"Transformers {transformers.__version__}"):
        return train(*args, **kwargs)
    settings = [arguments.learning_rate, arguments.weight_decay, arguments.per_device_train_batch_size, arguments.seed]
    training = Training(Identity("trainer", settings), Peers(arguments.device), users_handlers)
    with contextlib.closing(training), contextlib.closing(ours := _Run(trainer, training)):
        if resumed := ours.resume(call.arguments.get("resume_from_checkpoint")):
            call.arguments["resume_from_checkpoint"] = str(resumed)
        callbacks.append(ours)
        try:
            with place.restored(trainer, resumed, ours.world_before):
                return train(*call.args, **call.kwargs)
        finally:
            trainer.remove_callback(ours)


class _Run(transformers.TrainerCallback):
    """One call of `Trainer.train`. It saves after all that the Trainer does at the end of a step or an epoch."""

    def __init__(self, trainer: Any, training: Training) -> None:
        self._trainer, self._training = trainer, training
        self._hooks = contextlib.ExitStack()
        self._resumed: Path | None = None
        self._prefetch: Prefetch | None = None
        self._is_in_epoch = self._is_finished = self._has_begun = False
        self._own: Path | None = None
        """The user's checkpoint, for as long as it has the present state."""
        self._own_listing: list[str] = []
        self._own_folders: list[str] = []
        """The user's newest checkpoint, and then the best if there is one."""
        self._earlier_seconds = 0.0
        self.world_before = 0

    def resume(self, given: Any) -> Path | None:
        """None where the Trainer should do as the code has told it."""
        args = self._trainer.args
        if (snapshot := self._training.resume(keeps_own_files=args.should_save)) is None:
            return None
        if given is True:
            given = os.path.isdir(args.output_dir) and get_last_checkpoint(args.output_dir)
        # Such as one on a lasting volume, whose upload was lost with its pod.
        if min(self._training.peers.gather(_step_of(given))) > snapshot.record.step:
            return None
        snapshot.fetch()
        if (snapshot.folder / _BASE).exists() and self._training.peers.is_first_in_pod:
            for entry in own_files.local_path((snapshot.folder / _BASE).read_text()).iterdir():
                if not weights.supersede(snapshot.folder, entry):
                    with contextlib.suppress(FileExistsError):
                        (snapshot.folder / entry.name).symlink_to(entry)
        self._training.peers.wait_for_all()
        self._resumed, self._earlier_seconds = snapshot.folder, snapshot.record.times.trained
        self.world_before = snapshot.record.world
        return self._resumed

    def close(self) -> None:
        self._hooks.close()

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        trainer = self._trainer
        self._hooks.close()  # auto_find_batch_size begins more than once.
        self._prefetch = Prefetch(trainer, self._resumed, self._hooks)
        self._hooks.enter_context(intercepted(trainer, "_maybe_log_save_evaluate", self._after_step_or_epoch))
        self._hooks.enter_context(intercepted(trainer, "_save_checkpoint", self._save_own))
        self._hooks.enter_context(intercepted(trainer, "_finalize_training", self._finalize))
        if self._resumed:
            self._is_finished = resuming.skip_if_finished(trainer, resuming.state_in(self._resumed), self._hooks)
            files = sorted((self._resumed / ADDITIONS).glob("counts-*.json"))
            counts = json.loads(files[trainer.args.process_index % len(files)].read_text())
            trainer._tr_loss += counts.pop("loss")
            vars(trainer).update(counts)
            self._take_over_checkpoints(own_files.read_places(self._resumed / _PLACES))
        self._training.begin([trainer.model], saves_frozen=not hasattr(trainer.model, "peft_config"))

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        if self._resumed and not self._has_begun:  # Only now, as `eval_on_start` has changed them once more.
            resuming.restore_callbacks(self._trainer, self._resumed)
        self._is_in_epoch = self._has_begun = True

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._own = None

    def on_evaluate(self, *_: Any, **__: Any) -> None:
        self._own = None  # It may have changed the learning rate.

    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        self._is_in_epoch = False

    def _take_over_checkpoints(self, places: dict[str, str]) -> None:
        """They have been put back where they were, and `output_dir` may be a new temporary folder."""
        trainer, best = self._trainer, resuming.state_in(Path(str(self._resumed))).best_model_checkpoint
        for before, source in places.items():
            target = os.path.join(trainer.args.output_dir, os.path.basename(source))
            if trainer.args.should_save and os.path.isdir(source) and not os.path.isdir(target):
                shutil.copytree(source, target)
            self._own_folders.append(source)
            if before == best:
                trainer.state.best_model_checkpoint = target if os.path.isdir(target) else source

    def _after_step_or_epoch(self, log_save_evaluate: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        log_save_evaluate(*args, **kwargs)
        if self._own:
            # The Trainer's rotation may have deleted it at once, and a callback may have moved or trimmed it.
            has_changed = bool(self._own_listing) and local.files_in(self._own) != self._own_listing
            is_gone = self._trainer.args.should_save and not (self._own / _STATE).exists()
            self._own = None if self._training.peers.greatest([int(has_changed or is_gone)])[0] else self._own
        state, control = self._trainer.state, self._trainer.control
        # A resume would leave out what the end of the epoch does.
        ends_epoch = self._is_in_epoch and (float(state.epoch).is_integer() or control.should_epoch_stop)
        can_save = not (ends_epoch or control.should_training_stop)
        self._training.step_ended(state.global_step, self._write, can_save=can_save)

    def _finalize(self, finalize: Callable[..., Any], trial: Any, samples: int, start_time: float) -> Any:
        if self._is_finished:  # What follows the training draws what it would have drawn.
            self._trainer._load_rng_state(str(self._resumed))
        self._training.finish(self._trainer.state.global_step, self._write)
        return finalize(trial, samples, start_time - self._earlier_seconds)

    def _save_own(self, save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        training, state, peers = self._training, self._trainer.state, self._training.peers
        # Before the Trainer deletes an older checkpoint to make way for this one.
        training.weights.require_finite(state.global_step, peers.gather(training.weights.spoilt()))
        folder = Path(
            os.path.abspath(self._trainer._get_output_dir(None)), f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}"
        )
        note = peers.is_first_in_pod and note_unsettled(own_files.notes(), training.key, training.next_serial, folder)
        save(*args, **kwargs)
        peers.wait_for_all()
        listings = peers.gather(local.files_in(folder) if note else [])
        if note and set(listings[peers.rank]).issuperset(path for listing in listings for path in listing):
            note.unlink()
        self._own, self._own_listing = folder, listings[peers.rank]
        self._own_folders = [str(folder), *filter(None, [state.best_model_checkpoint])]
        training.own_files_changed(self._own_folders)

    def _write(self, folder: Path) -> None:
        trainer, args = self._trainer, self._trainer.args
        trainer.store_flos()
        (folder / ADDITIONS).mkdir(exist_ok=True)
        weights.write(trainer, folder, self._own)
        if self._own is None or args.save_only_model:
            write_training_state(trainer, folder)
        else:
            trainer._save_rng_state(str(folder))
        if self._prefetch:
            self._prefetch.dump(folder)
        counts = {"loss": trainer._tr_loss.item(), **{name: getattr(trainer, name) for name in _COUNTS}}
        (folder / ADDITIONS / f"counts-{args.process_index:06}.json").write_text(json.dumps(counts))
        if args.process_index == 0:
            (folder / resuming.MARK).touch()
            _write_state(trainer, folder)
            own_files.write_places(folder / _PLACES, self._own_folders)
            if self._own:
                (folder / _BASE).write_text(own_files.stored_name(self._own))


def _write_state(trainer: Any, folder: Path) -> None:
    """With what the callbacks hold now. The Trainer's own state stays as it is."""
    state = copy.copy(trainer.state)
    stateful: dict[str, list[Any]] = {}
    for callback in (*trainer.callback_handler.callbacks, trainer.control):
        if isinstance(callback, ExportableState):
            stateful.setdefault(type(callback).__name__, []).append(callback.state())
    state.stateful_callbacks = {name: each if each[1:] else each[0] for name, each in stateful.items()}
    (folder / _STATE).write_text(json.dumps({name: getattr(state, name) for name in state.__dataclass_fields__}))


def _step_of(checkpoint: Any) -> int:
    try:
        return int(json.loads(Path(checkpoint, _STATE).read_bytes())["global_step"])
    except (OSError, ValueError, TypeError, KeyError):
        return -1

"""Stores the checkpoints that the Trainer writes."""

from __future__ import annotations

import contextlib
import inspect
import shutil
import traceback
import warnings
from collections.abc import Iterable
from pathlib import Path
from types import FrameType
from typing import Any

import torch
import transformers
from transformers import TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from .. import save, scratch_dir
from ..rank import single_use
from ..rank.sigterm import StopRequest
from ..rank.training.finite import Weights
from ..rank.training.peers import Peers
from . import resuming
from .batches import Prefetch
from .resuming import ADDITIONS, BEST


class Run:
    """One call of `Trainer.train`, under TrainerCallback."""

    def __init__(
        self,
    ) -> None:
        frame = _training_frame()
        self._trainer, resumed = frame.f_locals["self"], frame.f_locals["resume_from_checkpoint"]
        self._args: TrainingArguments = self._trainer.args
        self._resumed = Path(resumed) if resumed else None
        self._hooks = contextlib.ExitStack()
        self._stopping = self._is_in_epoch = self._saves_at_epoch_end = self._has_begun = False
        self._restored_best: int | None = None
        if self._resumed:
            self._restored_best = resuming.complete(self._trainer, self._resumed, self._hooks)
        self._prefetch = Prefetch(self._trainer, self._resumed, self._hooks)
        self._weights = Weights([self._trainer.model])
        self._sigterm = StopRequest(users_handlers, lambda: any(frame is each for each in _stack()))
        self._sigterm.listen()

    def close(self) -> None:
        self._sigterm.close()
        self._hooks.close()

    def finished(self) -> None:
        self.close()
        if self._resumed:
            single_use.note_finished(self._trainer, self._resumed)
        if self._sigterm.received:
            raise self._sigterm.exception(SystemExit(143))

    def epoch_begins(self) -> None:
        if self._resumed and not self._has_begun:  # Only now, as `eval_on_start` has changed them once more.
            resuming.restore_callbacks(self._trainer, self._resumed)
        self._is_in_epoch = self._has_begun = True

    def step_ended(self, control: TrainerControl) -> None:
        self._sigterm.listen()
        self._stopping = _on_any_rank(self._sigterm.received, self._args.device)
        control.should_save |= self._stopping

    def epoch_ended(self, control: TrainerControl) -> None:
        control.should_save |= self._saves_at_epoch_end
        self._is_in_epoch = self._saves_at_epoch_end = False

    def saved(self, control: TrainerControl) -> None:
        args, state = self._args, self._trainer.state
        ends_epoch = self._is_in_epoch and (float(state.epoch).is_integer() or control.should_training_stop)
        if ends_epoch and (self._stopping or args.eval_strategy == "epoch"):
            self._saves_at_epoch_end = True  # A resume would leave out what the end of the epoch does.
            return
        # Also a barrier: on a disk that pods share, every rank must have finished writing.
        stopping = _on_any_rank(self._stopping, args.device)
        self._weights.require_finite(state.global_step, Peers(args.device).gather(self._weights.spoilt()))
        folder = Path(args.output_dir or ".", f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}").absolute()
        save(self._with_additions(folder), step=state.global_step)
        if args.local_process_index == 0 and not args.should_save and folder.is_relative_to(scratch_dir()):
            _rotate(folder.parent, args.save_total_limit, state)
        if stopping:
            self.close()
            raise self._sigterm.exception(SystemExit(143))

    def _with_additions(self, folder: Path) -> Path:
        """Links to the checkpoint's files and to an older checkpoint that is the best, and what else a resume needs."""
        args, state, links = self._args, self._trainer.state, scratch_dir() / "trainer-checkpoint"
        if args.local_process_index == 0:
            shutil.rmtree(links, ignore_errors=True)
            (links / ADDITIONS).mkdir(parents=True)
            (links / resuming.MARK).touch()
            for entry in folder.glob("*"):
                (links / entry.name).symlink_to(entry)
            best = folder.with_name(f"{PREFIX_CHECKPOINT_DIR}-{state.best_global_step}")
            # Every pod has the whole of one that was restored.
            is_ours = state.best_global_step != self._restored_best or args.process_index == 0
            if best != folder and best.is_dir() and is_ours:
                (links / BEST).symlink_to(best)
        _on_any_rank(False, args.device)
        self._prefetch.dump(links)
        if args.save_only_model:
            try:
                write_training_state(self._trainer, links)
            except (NotImplementedError, RuntimeError, TypeError, ValueError) as error:
                warnings.warn(f"The optimizer cannot be saved, so a restart will fail: {error!r}", stacklevel=1)
        return links


def write_training_state(trainer: Any, folder: Path) -> None:
    """What `save_only_model` leaves out."""
    trainer._save_optimizer_and_scheduler(str(folder))
    trainer._save_scaler(str(folder))
    trainer._save_rng_state(str(folder))


def _stack() -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]


def _training_frame() -> FrameType:
    """Callbacks are given neither the Trainer nor the checkpoint that it resumes from."""
    for frame in _stack():
        is_training = {"self", "resume_from_checkpoint"} <= set(frame.f_code.co_varnames)
        if is_training and isinstance(frame.f_locals.get("self"), transformers.Trainer):
            return frame
    raise RuntimeError("checkpoints.TrainerCallback works only within transformers.Trainer.train")


def users_handlers(handler: Any) -> Iterable[Any]:
    """That of `enable_jit_checkpoint` makes each rank save and stop on its own, at a different step."""
    return [getattr(getattr(handler, "__self__", None), "_original_sigterm_handler", handler)]


def _rotate(output: Path, limit: int | None, state: TrainerState) -> None:
    """The Trainer deletes old checkpoints only on the first pod."""
    steps = {path.name.rpartition("-")[2]: path for path in output.glob(f"{PREFIX_CHECKPOINT_DIR}-*")}
    for step in sorted(filter(str.isdecimal, steps), key=int)[: -limit if limit else 0]:
        if int(step) != state.best_global_step:
            shutil.rmtree(steps[step], ignore_errors=True)


def _on_any_rank(flag: bool, device: torch.device) -> bool:
    """The signal finds ranks at different steps, and they must all stop at the same one."""
    return bool(Peers(device).greatest([int(flag)])[0])

"""Where in its epochs a resumed Trainer goes on.

The Trainer tells that from its step alone. In a world twice as large, it would take half of the training for all of it.
It would also take a stream for one that never begins again.
"""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torch.optim.lr_scheduler import LambdaLR

from ..rank.interception import intercepted
from .resuming import state_in

_ROUNDING = 1e-6
_EPOCHS_OF_A_STREAM = sys.maxsize


@contextlib.contextmanager
def restored(trainer: Any, resumed: Path | None, world_before: int) -> Iterator[None]:
    """The steps go on counting, and `max_steps` moves, unless the user has given it."""
    args, stored = trainer.args, state_in(resumed) if resumed else None
    if stored is None:
        yield
        return
    accumulation = args.gradient_accumulation_steps
    done: int | None = None
    """In steps of the present size, if those are of another."""

    def find_place(find: Callable[..., Any], max_steps: int, per_epoch: int, epochs: int, *rest: Any) -> Any:
        nonlocal done
        place, done = find(max_steps, per_epoch, epochs, *rest), None
        if epochs == _EPOCHS_OF_A_STREAM and not args.ignore_data_skip:
            # The Trainer counts each pass as an epoch of `max_steps`.
            epoch = math.ceil(stored.epoch) - 1
            steps = (stored.epoch - epoch) * stored.max_steps * world_before / args.world_size
            return epoch, min(math.ceil(steps - _ROUNDING), max_steps - 1) * accumulation
        steps = max_steps if stored.epoch >= args.num_train_epochs else int(stored.epoch * per_epoch + _ROUNDING)
        if args.max_steps > 0 or stored.max_steps == max_steps or stored.global_step == steps:
            return place
        done = steps
        trainer.state.max_steps = stored.global_step + max_steps - done
        return done // per_epoch, 0 if args.ignore_data_skip else done % per_epoch * accumulation

    def move_schedule(prepare: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        prepared = prepare(*arguments, **options)
        # The Trainer has made it for the new number of steps.
        if done is not None and trainer._created_lr_scheduler and isinstance(trainer.lr_scheduler, LambdaLR):
            trainer.lr_scheduler.last_epoch = done - 1
            trainer.lr_scheduler.step()
        return prepared

    with (
        intercepted(trainer, "_init_training_state", find_place),
        intercepted(trainer, "_prepare_for_training", move_schedule),
    ):
        yield

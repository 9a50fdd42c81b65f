"""`checkpoints.steps`: saving and resuming for a loop of the user's own."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Generator, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from ..rank import session
from ..rank.training import random_state
from ..rank.training.finite import Weights
from ..rank.training.identity import Identity
from ..rank.training.peers import Peers, world_size_of_job
from ..rank.training.training import Training
from .data import Batches
from .state import State


def start(total: int, data: Iterable[Any] | None, values: Mapping[str, Any]) -> Iterator[Any]:
    """Refuses what it can at the call. The rest happens as the loop begins."""
    state, weights = State(values), Weights(values.values())
    has_gpu = torch.cuda.is_initialized()
    device = weights.device() or (torch.device("cuda", torch.cuda.current_device()) if has_gpu else None)
    batches, peers = None if data is None else Batches(data, device), Peers(device)
    if isinstance(session.current(), session.Nowhere):
        session.current().latest_step()  # It refuses FLYTE_MULTIGPU_RESUME_FROM.
        warnings.warn("checkpoints.steps stores nothing, because Flyte has given no checkpoint prefix", stacklevel=3)
        return (_item(step, batches) for step in range(total))
    if peers.size != world_size_of_job():
        raise RuntimeError(
            f"checkpoints.steps needs the job's {world_size_of_job()} ranks to agree on when to save. "
            "Call torch.distributed.init_process_group() or hvd.init() first, and run the loop on every rank"
        )
    rates = [group.get("lr") for optimizer in state.optimizers for group in optimizer.param_groups]
    training = Training(Identity("steps", rates), peers, is_asked_for=True)
    return _Steps(_Loop(training, state, batches, device).run(total), training)


def _item(step: int, batches: Batches | None) -> Any:
    return step if batches is None else (step, batches.take())


class _Steps:
    """A variable or a progress bar may keep this after a `break`. Only the `for` keeps what `__iter__` returns."""

    def __init__(self, items: Generator[Any, None, None], training: Training) -> None:
        self._items, self._training = items, training

    def __iter__(self) -> Iterator[Any]:
        try:
            for item in self._items:  # noqa: UP028 (`yield from` would close them, and another `for` may go on)
                yield item
        finally:
            self._training.pause()

    def __next__(self) -> Any:
        return next(self._items)

    def close(self) -> None:
        self._items.close()


class _Loop:
    def __init__(self, training: Training, state: State, batches: Batches | None, device: torch.device | None) -> None:
        self._training, self._state, self._batches, self._device = training, state, batches, device
        self._generators = batches.generators if batches else []
        self._has_stepped = False

    def run(self, total: int) -> Generator[Any, None, None]:
        with contextlib.closing(self._training), register_optimizer_step_post_hook(self._optimizer_stepped):
            done = self._resume()
            self._training.begin(self._state.values.values())
            while done < total:
                self._has_stepped = False
                yield _item(done, self._batches)
                done += 1
                # Gradients that are still being accumulated are in no snapshot.
                can_save = self._has_stepped or not self._state.has_gradients()
                can_save &= self._batches is None or self._batches.knows_position
                self._training.step_ended(done, self._write, can_save=can_save)
            self._training.finish(done, self._write)

    def _optimizer_stepped(self, *_: object) -> None:
        self._has_stepped = True

    def _write(self, folder: Path) -> None:
        with self._training.peers.before_gather():
            position = self._batches.position() if self._batches else None
            own = {"random": random_state.capture(self._generators, self._device), "position": position}
        self._state.write(folder, self._training.peers, own)

    def _resume(self) -> int:
        peers = self._training.peers
        if (snapshot := self._training.resume()) is None:
            return 0
        own, world = self._state.load(snapshot, peers), snapshot.record.world
        # A rank that is new keeps the numbers that the code has given it, or it would draw the same as another.
        numbers = own["random"] if peers.rank < world else random_state.capture(self._generators, self._device)
        if self._batches and own["position"]:
            self._batches.go_to(own["position"], world, peers.size)
        random_state.restore(numbers, self._generators, self._device)
        return snapshot.record.step

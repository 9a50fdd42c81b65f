"""Where one rank is in its training, beyond what Lightning stores: its random numbers, its data and its metrics."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torchmetrics import Metric

from ...sections import slow_section
from ..rank.interception import intercepted
from ..rank.training import random_state

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_PERSISTENT_WORKERS = (
    "The generators of persistent DataLoader workers cannot be restored. The samples come in the same order as in an "
    "undisturbed run, but random augmentation draws other numbers. persistent_workers=False makes it exact"
)


class Position:
    """What it dumps is of the plain types that `torch.load` accepts with `weights_only`."""

    def __init__(self, trainer: Trainer, hooks: contextlib.ExitStack) -> None:
        self._trainer, self._loop = trainer, trainer.fit_loop
        self._loaded: dict[str, Any] | None = None
        self._is_resuming = False
        self._sums: dict[str, list[torch.Tensor]] = {}
        # An epoch's order is drawn when its iterator is made, or at its first batch.
        self._at_iterator: dict[str, Any] | None = None
        self._at_first_batch: dict[str, Any] | None = None
        hooks.enter_context(intercepted(self._loop, "_load_combined_loader_states", self._before_first_iterator))
        hooks.enter_context(intercepted(self._loop, "on_advance_start", self._start_epoch))
        hooks.enter_context(intercepted(self._loop.epoch_loop, "on_run_start", self._start_data))

    def dump(self, *, mid_epoch: bool) -> dict[str, Any]:
        trainer = self._trainer
        return {
            "mid_epoch": mid_epoch,
            "random": [self._at_iterator, self._at_first_batch, self._random()][0 if mid_epoch else 2 :],
            "loaders": _on_cpu(self._combined_loader._state_dicts()),
            "should_stop": bool(trainer.should_stop),
            "accumulation": trainer.accumulate_grad_batches,
            "loaded_in_epoch": self._loop._last_train_dl_reload_epoch,
            "logged": _on_cpu(dict(trainer._logger_connector._callback_metrics)),
            "sums": _on_cpu({**self._sums, **self._running_sums()}),
            "metrics": {name: _on_cpu([each.metric_state, each._update_count]) for name, each in self._metrics()},
        }

    def load(self, ranks: list[dict[str, Any]], checkpoint: dict[str, Any]) -> None:
        """Before Lightning restores its loops from `checkpoint`."""
        trainer, loops = self._trainer, checkpoint["loops"]["fit_loop"]
        self._loaded = loaded = dict(ranks[trainer.global_rank % len(ranks)])
        trainer.should_stop = loaded["should_stop"]
        if len(ranks) == trainer.world_size:
            loops["state_dict"].pop("combined_loader", None)  # Rank 0's.
            return
        # The ranks' shares of the data have changed, so only how much of the epoch is done still holds.
        loaded |= {"random": [None] * 3, "loaders": [], "sums": {}, "metrics": {}}
        if loaded["mid_epoch"]:
            batches = loops["epoch_loop.batch_progress"]["current"]
            steps = batches["completed"] * len(ranks) // trainer.world_size // loaded["accumulation"]
            batches.update(dict.fromkeys(batches, steps * loaded["accumulation"]))

    def training_starts(self) -> None:
        if self._loaded is None:
            return
        trainer, device = self._trainer, self._trainer.strategy.root_device
        self._is_resuming = True
        trainer.accumulate_grad_batches = self._loaded["accumulation"]
        trainer._logger_connector._callback_metrics.update(_moved(self._loaded["logged"], device))
        self._sums = self._loaded["sums"]
        self._loop._last_train_dl_reload_epoch = self._loaded["loaded_in_epoch"]
        for loader in self._combined_loader.flattened:
            if getattr(loader, "persistent_workers", False):
                if trainer.current_epoch == 0:
                    loader._iterator = None  # Starting the workers draws a number, before the order is drawn.
                else:
                    warnings.warn(_PERSISTENT_WORKERS, stacklevel=1)
        for name, metric in self._metrics():
            if name in self._loaded["metrics"]:
                values, metric._update_count = _moved(self._loaded["metrics"][name], metric.device)
                for key, value in values.items():
                    setattr(metric, key, value)
        # Lightning expects a checkpoint from within a hook, and would leave out or repeat part of an iteration.
        for loop in (self._loop, self._loop.epoch_loop, self._loop.epoch_loop.val_loop):
            loop.on_iteration_done()

    def nothing_is_left(self) -> None:
        """What follows the training draws what it would have drawn."""
        if self._loaded:
            self._set_random(self._loaded["random"][-1])

    def batch_ended(self) -> None:
        """An epoch's logged value exists only once the resumed run has logged it again."""
        results = self._loop.epoch_loop._results
        for key in self._sums.keys() & results.keys():
            result, (value, *count) = results[key], _moved(self._sums.pop(key), results[key].value.device)
            is_extreme = result.meta.is_max_reduction or result.meta.is_min_reduction
            result.value = result.meta.reduce_fx(result.value, value) if is_extreme else result.value + value
            if count:
                result.cumulated_batch_size = result.cumulated_batch_size + count[0]

    def _before_first_iterator(self, load_states: Callable[[], None]) -> None:
        load_states()
        self._at_iterator = self._random()

    def _start_epoch(self, start: Callable[[], None]) -> None:
        loaded = self._loaded if self._is_resuming else None
        if loaded and loaded["mid_epoch"]:
            self._loop._restart_stage = "restarted_mid_epoch"  # The epoch's first hooks have run.
        else:
            self._sums = {}
        if loaded and not loaded["mid_epoch"]:
            if loaded["loaders"]:  # The state is that of the last epoch's iterator.
                self._combined_loader._load_state_dicts(loaded["loaders"])
                iter(self._combined_loader)
            self._set_random(loaded["random"][-1])
        start()
        if loaded and loaded["mid_epoch"]:
            self._loop.epoch_loop._restarting = True  # Keeps the count of batches.
            self._loop.epoch_loop._restart_stage = "restarted_on_last"

    def _start_data(self, start: Callable[[Any], None], fetcher: Any) -> None:
        loaded, self._is_resuming = self._loaded if self._is_resuming else None, False
        if loaded and loaded["mid_epoch"]:
            epoch_loop = self._loop.epoch_loop
            self._skip_to(epoch_loop.batch_progress.current.ready, loaded, fetcher)
            fetched = fetcher.fetched
            start(fetcher)
            if not self._all_loaders_are_stateful:
                fetcher.fetched = fetched
            epoch_loop.on_iteration_done()
            return
        if self._trainer.current_epoch > 0:
            self._at_iterator = self._random()
        start(fetcher)
        self._at_first_batch = self._random()

    def _skip_to(self, batch: int, loaded: dict[str, Any], fetcher: Any) -> None:
        """A plain DataLoader has no state to restore, so it goes through the same batches again."""
        self._at_iterator, self._at_first_batch, now = loaded["random"]
        self._set_random(self._at_iterator)
        if self._all_loaders_are_stateful:
            if loaded["loaders"]:
                self._combined_loader._load_state_dicts(loaded["loaders"])
                iter(fetcher)
        elif loaded["loaders"]:
            raise RuntimeError(
                "Cannot resume within an epoch when only some of the train loaders have `state_dict`. "
                "Give it to all of them, or to none"
            )
        else:
            iter(fetcher)
            self._set_random(self._at_first_batch)
            batches = getattr(fetcher, "iterator_wrapper", fetcher)
            for _ in range(batch):
                with slow_section("skipping the batches that were trained on", timeout=1800):
                    next(batches, None)
        self._set_random(now)

    @property
    def _combined_loader(self) -> Any:
        return self._loop._combined_loader

    @property
    def _all_loaders_are_stateful(self) -> bool:
        return all(hasattr(loader, "load_state_dict") for loader in self._combined_loader.flattened)

    def _metrics(self) -> list[tuple[str, Metric]]:
        return [
            (name, each) for name, each in self._trainer.lightning_module.named_modules() if isinstance(each, Metric)
        ]

    def _running_sums(self) -> dict[str, list[torch.Tensor]]:
        return {
            key: [result.value, *([result.cumulated_batch_size] if result.meta.is_mean_reduction else [])]
            for key, result in self._loop.epoch_loop._results.items()
            if result.is_tensor and result.meta.on_epoch and not result.has_reset
        }

    def _generators(self) -> list[torch.Generator]:
        found = []
        for loader in self._combined_loader.flattened:
            samplers = [
                getattr(getattr(loader, "batch_sampler", None), "sampler", None),
                getattr(loader, "sampler", None),
            ]
            # Lightning wraps a sampler to share it out among the ranks.
            samplers += [getattr(getattr(sampler, "dataset", None), "_sampler", None) for sampler in samplers]
            found += [getattr(holder, "generator", None) for holder in (loader, *samplers)]
        return [generator for generator in found if isinstance(generator, torch.Generator)]

    def _random(self) -> dict[str, Any]:
        return random_state.capture(self._generators(), self._trainer.strategy.root_device)

    def _set_random(self, states: dict[str, Any] | None) -> None:
        random_state.restore(states, self._generators(), self._trainer.strategy.root_device)


def _on_cpu(value: Any) -> Any:
    return _moved(value, torch.device("cpu"))


def _moved(value: Any, device: torch.device) -> Any:
    return apply_to_collection(value, torch.Tensor, lambda tensor: tensor.detach().to(device))

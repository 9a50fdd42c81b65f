"""The batch that the Trainer's loader has fetched ahead.

A dataset or a collator that draws random numbers, as masking does, has drawn this batch's before the checkpoint. The
Trainer would draw them anew, and restore its generators one batch too late.
"""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

from accelerate.data_loader import DataLoaderShard  # type: ignore[import-untyped]
from torch.utils.data import IterableDataset

from ..rank.interception import intercepted
from .resuming import ADDITIONS


class Prefetch:
    def __init__(self, trainer: Any, resumed: Path | None, hooks: contextlib.ExitStack) -> None:
        self._trainer, self._resumed = trainer, resumed
        self._name = ADDITIONS / f"next-batch-{trainer.args.process_index}-of-{trainer.args.world_size}.pickle"
        self._last: Any = None
        self._stored: list[Any] = []
        self._has_loaded_generators = False
        loader = trainer.callback_handler.train_dataloader
        # Workers have generators of their own, and a stream is read again from its start.
        if not isinstance(loader, DataLoaderShard) or loader.num_workers or isinstance(loader.dataset, IterableDataset):
            return
        hooks.enter_context(intercepted(loader.base_dataloader, "collate_fn", self._collate))
        if resumed and (resumed / self._name).is_file() and not trainer.args.ignore_data_skip:
            batch_size, batch = pickle.loads((resumed / self._name).read_bytes())
            if batch_size == trainer._train_batch_size:
                self._stored = [batch]
                hooks.enter_context(intercepted(trainer, "_load_rng_state", self._load_generators))

    def dump(self, checkpoint: Path) -> None:
        if self._last is not None and not float(self._trainer.state.epoch).is_integer():
            with contextlib.suppress(pickle.PicklingError, AttributeError, TypeError):
                (checkpoint / self._name).write_bytes(pickle.dumps((self._trainer._train_batch_size, self._last)))

    def _collate(self, collate: Callable[[Any], Any], samples: Any) -> Any:
        if self._stored:
            self._last = self._stored.pop()
            self._trainer._load_rng_state(str(self._resumed))
        else:
            self._last = collate(samples)
        return self._last

    def _load_generators(self, load: Callable[[str], None], checkpoint: str) -> None:
        if not self._has_loaded_generators:
            self._has_loaded_generators = True
            load(checkpoint)

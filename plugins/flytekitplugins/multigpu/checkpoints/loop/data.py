"""The batches of `checkpoints.steps`, epoch after epoch, and the way back to a place in them."""

from __future__ import annotations

import collections
import itertools
import pickle
import warnings
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import torch
import wrapt
from torch.utils.data import DataLoader, IterableDataset

from ...sections import slow_section
from ..rank.training import random_state
from .values import has_state

_SKIP_TIMEOUT = 1800.0
_END = object()
# Accelerate wraps a batch sampler, which wraps a sampler.
_SAMPLER_DEPTH = 3
_SETTINGS = (
    *("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context"),
    *("generator", "prefetch_factor", "persistent_workers", "in_order"),
)


class Batches:
    def __init__(self, data: Iterable[Any], device: torch.device | None) -> None:
        if not isinstance(data, Iterable) and not hasattr(data, "__getitem__"):
            raise TypeError(f"checkpoints.steps takes a loader or a list after the total, not a {type(data).__name__}")
        self._parts = _parts_of(data)
        self.generators = random_state.generators_of(self._parts)
        self._device = device
        self._indices: _Indices | None = None
        self._data = self._stateful(data) if _is_plain_loader(data) else data
        self._iterator: Iterator[Any] | None = None
        # The code may have set it, and run one loop for each epoch.
        epochs = (getattr(part, "epoch", 0) for part in self._parts if hasattr(part, "set_epoch"))
        self._epoch, self._taken = max((epoch for epoch in epochs if isinstance(epoch, int)), default=0), 0
        self._at_start: random_state.State | None = None
        self._is_stream = isinstance(getattr(data, "dataset", None), IterableDataset)
        self._unheard_workers = 0

    @property
    def knows_position(self) -> bool:
        """Until each worker has delivered after a resume, a stream of `datasets` reports that it is at its start."""
        return not self._unheard_workers

    def take(self) -> Any:
        self._unheard_workers = max(0, self._unheard_workers - 1)
        if self._iterator is not None and (batch := next(self._iterator, _END)) is not _END:
            self._taken += 1
            return batch
        self._epoch += self._iterator is not None
        if (batch := next(self._begin_epoch(), _END)) is _END:
            raise ValueError(
                f"The data of checkpoints.steps has no batch in epoch {self._epoch}. Give it a loader or a list that "
                "is not empty, or a generator that lasts for all the steps"
            )
        self._taken = 1
        return batch

    def position(self) -> dict[str, Any]:
        state = _state_of(self._data) if self._goes_on_from_state() else None
        place = {"epoch": self._epoch, "taken": self._taken, "length": self._length(), "at_start": self._at_start}
        return {**place, "state": state, "indices": self._indices and self._indices.at_start}

    def go_to(self, position: dict[str, Any], world_before: int, world: int) -> None:
        """It draws random numbers, so restore those afterwards."""
        if position["epoch"] != self._epoch and position["state"] is None and _reuses_iterator(self._data):
            iter(getattr(self._data, "base_dataloader", self._data))
        self._epoch, self._taken, state = position["epoch"], position["taken"], position["state"]
        before, now = position["length"], self._length()
        if world != world_before or before != now:  # Each rank's share has changed, and only how much is done holds.
            self._taken = self._taken * now // before if before and now else self._taken * world_before // world
            state = None
        random_state.restore(position["at_start"], self.generators, self._device)
        if self._indices:
            self._indices.resumed = position["indices"], self._taken
        if self._is_stream and state is not None:
            self._unheard_workers = getattr(self._data, "num_workers", 0)
        iterator = self._begin_epoch(state)
        for _ in range(self._taken if state is None and not self._indices else 0):
            with slow_section("skipping the batches that were trained on", timeout=_SKIP_TIMEOUT):
                next(iterator, None)

    def _begin_epoch(self, state: Any = None) -> Iterator[Any]:
        for part in self._parts:  # The loop has no other place for it.
            if callable(set_epoch := getattr(part, "set_epoch", None)):
                set_epoch(self._epoch)
        if state is not None:
            self._data.load_state_dict(state)  # type: ignore[attr-defined]
        self._at_start = random_state.capture(self.generators, self._device)
        self._iterator = iter(self._data)
        return self._iterator

    def _goes_on_from_state(self) -> bool:
        if hasattr(self._data, "use_stateful_dataloader"):
            # Accelerate's always has the methods, and its state leaves out the order in which it has shuffled.
            return bool(self._data.use_stateful_dataloader) and self._is_stream
        return has_state(self._data)

    def _length(self) -> int | None:
        try:
            return len(self._parts[0])
        except TypeError:
            return None

    def _stateful(self, loader: Any) -> Iterable[Any]:
        """One that gives the same batches, and can go on from a state. A stream that has none is read again."""
        dataset, options = loader.dataset, {name: getattr(loader, name) for name in _SETTINGS}
        if isinstance(dataset, IterableDataset):
            if not hasattr(dataset, "state_dict"):
                return loader  # type: ignore[no-any-return]
            options |= {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
        else:
            is_batched = loader.batch_sampler is not None
            self._indices = _Indices(loader.batch_sampler if is_batched else loader.sampler, self.generators)
            options |= (
                {"batch_sampler": self._indices} if is_batched else {"sampler": self._indices, "batch_size": None}
            )
            dataset = _WithRandomState(dataset) if loader.num_workers else dataset
        try:
            from torchdata.stateful_dataloader import StatefulDataLoader  # type: ignore[import-untyped]
        except ImportError as error:
            raise ImportError(
                f"checkpoints.steps needs torchdata for a DataLoader. Add it to the image ({error})"
            ) from None
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*set_vital")
            stateful: Iterable[Any] = StatefulDataLoader(dataset, **options)
        return stateful


def _is_plain_loader(data: object) -> bool:
    kind: Any = type(data)
    is_loader = issubclass(kind, DataLoader)
    return is_loader and kind.__iter__ is DataLoader.__iter__ and kind._get_iterator is DataLoader._get_iterator


def _reuses_iterator(data: object) -> bool:
    """Such a loader draws other random numbers in its first epoch than in later ones."""
    return any(getattr(data, name, False) for name in ("persistent_workers", "use_stateful_dataloader"))


def _parts_of(data: object) -> list[Any]:
    """The data first, and then whatever may order it."""
    parts = [data]
    for _ in range(_SAMPLER_DEPTH):
        parts += [getattr(part, name, None) for part in parts for name in ("batch_sampler", "sampler")]
    parts.append(getattr(data, "dataset", None))
    return list({id(part): part for part in parts if part is not None}.values())


class _Indices:
    """A sampler's indices. To resume, it draws the epoch's again as they were, and loads no data for those it skips."""

    def __init__(self, sampler: Any, generators: list[Any]) -> None:
        self._sampler, self._generators = sampler, generators
        self._stateful = [each for each in _parts_of(sampler)[:2] if hasattr(each, "__iter__") and has_state(each)]
        self.at_start: Any = None
        self.resumed: tuple[Any, int] | None = None

    def __len__(self) -> int:
        return len(self._sampler) if isinstance(self._sampler, Sized) else 0

    def __iter__(self) -> Iterator[Any]:
        (at_start, skipped), self.resumed = self.resumed or (None, 0), None
        if at_start is None:
            self.at_start = random_state.capture(self._generators), pickle.dumps([*map(_state_of, self._stateful)])
            yield from self._sampler
            return
        self.at_start = numbers, states = at_start
        with random_state.unchanged(self._generators):
            random_state.restore(numbers, self._generators)
            for sampler, state in zip(self._stateful, pickle.loads(states), strict=False):
                sampler.load_state_dict(state)
            collections.deque(itertools.islice(indices := iter(self._sampler), skipped), maxlen=0)
        yield from indices

    # With these, torchdata leaves the skipping to this class.

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class _WithRandomState(wrapt.ObjectProxy):  # type: ignore[type-arg,unused-ignore]
    """torchdata keeps each worker's state of the dataset. This adds the generators from which augmentation draws."""

    def state_dict(self) -> dict[str, Any]:
        dataset = self.__wrapped__
        numbers = random_state.capture(random_state.generators_of([dataset]))
        numbers["torch"] = numbers["torch"].numpy().tobytes()
        return {"random": pickle.dumps(numbers), "own": _state_of(dataset) if has_state(dataset) else None}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        dataset, numbers = self.__wrapped__, pickle.loads(state["random"])
        numbers["torch"] = torch.frombuffer(bytearray(numbers["torch"]), dtype=torch.uint8)
        random_state.restore(numbers, random_state.generators_of([dataset]))
        if state["own"] is not None:
            dataset.load_state_dict(state["own"])

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _WithRandomState, (self.__wrapped__,)


def _state_of(value: Any) -> Any:
    return value.state_dict()

"""A dict that `checkpoints.steps` was given.

The code may know what is in it under other names too, as with `{"losses": losses}`. So an object that the loop has
changed in place is restored in place, and one that the loop has replaced is replaced.
"""

from __future__ import annotations

import collections
import sys
from typing import Any

import torch

from ..rank.training import random_state

# For each entry that a container had at first: None if it is another object by now, and else the same of its entries.
Kept = dict[Any, Any]

_SEQUENCES = (list, tuple, collections.deque)


class Values:
    def __init__(self, name: str, values: dict[Any, Any]) -> None:
        self._values, self._at_first = values, _Original(name, values)

    def state_dict(self) -> dict[str, Any]:
        return {"values": dict(self._values), "kept": self._at_first.kept(self._values)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        _restored(self._values, state["values"], state["kept"])


class _Original:
    def __init__(self, name: str, value: object) -> None:
        if has_state(value):
            raise TypeError(
                f"checkpoints.steps takes only plain values in a dict, and {name} is a {type(value).__name__}. "
                "Give it a keyword of its own"
            )
        self._value = value
        self._entries = {key: _Original(f"{name}[{key!r}]", each) for key, each in _entries(value).items()}

    def kept(self, value: object) -> Kept | None:
        if value is not self._value:
            return None
        present = _entries(value) if self._entries else {}
        return {key: each.kept(present[key]) if key in present else None for key, each in self._entries.items()}


def _entries(value: object) -> dict[Any, Any]:
    if isinstance(value, _SEQUENCES):
        return {number: each for number, each in enumerate(value) if not isinstance(each, int | float | str)}
    return value if isinstance(value, dict) else {}


def _restored(present: Any, saved: Any, kept: Kept | None) -> Any:
    numpy = sys.modules.get("numpy")
    if kept is None or present is saved:
        return saved
    if isinstance(present, dict) and isinstance(saved, dict):
        for key in kept.keys() - saved.keys():
            present.pop(key, None)
        for key, each in saved.items():
            present[key] = _restored(present[key], each, kept.get(key)) if key in present else each
    elif isinstance(present, _SEQUENCES) and isinstance(saved, _SEQUENCES):
        entries = _entries(present)
        items = [_restored(entries[n], each, kept.get(n)) if n in entries else each for n, each in enumerate(saved)]
        if not isinstance(present, tuple):
            present.clear()
            present.extend(items)
    elif isinstance(present, set) and isinstance(saved, set):
        present.clear()
        present.update(saved)
    elif isinstance(present, torch.Tensor) and present.shape == getattr(saved, "shape", None):
        present.detach().copy_(saved.detach())
    elif numpy and isinstance(present, numpy.ndarray) and present.flags.writeable and present.shape == saved.shape:
        present[...] = saved
    elif random_state.is_generator(present):
        random_state.copy(saved, present)
    elif type(present).__name__ == type(saved).__name__ and getattr(saved, "__dict__", None) and not callable(saved):
        vars(present).update(vars(saved))
    else:
        return saved
    return present


def has_state(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")

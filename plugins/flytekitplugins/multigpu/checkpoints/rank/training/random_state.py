"""The state of the random generators, in the plain types that `torch.load` accepts with `weights_only`."""

from __future__ import annotations

import contextlib
import json
import random
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

State = dict[str, Any]


def generators_of(holders: Iterable[object]) -> list[Any]:
    """Those that the objects keep in their attributes."""
    return [value for holder in holders for value in getattr(holder, "__dict__", {}).values() if is_generator(value)]


def is_generator(value: object) -> bool:
    numpy = sys.modules.get("numpy.random")
    kinds = (torch.Generator, random.Random, *((numpy.Generator, numpy.RandomState) if numpy else ()))
    return isinstance(value, kinds) and not isinstance(value, random.SystemRandom)


def capture(generators: Sequence[Any] = (), device: torch.device | None = None) -> State:
    """Python's, NumPy's and torch's, that of `device`, and `generators`."""
    state = {"python": random.getstate(), "torch": torch.get_rng_state(), "loaders": [*map(_get, generators)]}
    if numpy := sys.modules.get("numpy"):
        kind, keys, *rest = numpy.random.get_state()
        state["numpy"] = kind, keys.tolist(), *rest
    if device and device.type == "cuda":
        state["cuda"] = torch.cuda.get_rng_state(device)
    return state


def restore(state: State | None, generators: Sequence[Any] = (), device: torch.device | None = None) -> None:
    if state is None:
        return
    random.setstate(state["python"])
    torch.set_rng_state(state["torch"].cpu())
    for generator, own in zip(generators, state["loaders"], strict=False):
        _set(generator, own)
    if "numpy" in state and (numpy := sys.modules.get("numpy")):
        numpy.random.set_state(state["numpy"])
    if "cuda" in state and device and device.type == "cuda":
        torch.cuda.set_rng_state(state["cuda"].cpu(), device)


@contextlib.contextmanager
def unchanged(generators: Sequence[Any] = (), device: torch.device | None = None) -> Iterator[None]:
    before = capture(generators, device)
    try:
        yield
    finally:
        restore(before, generators, device)


def copy(source: Any, target: Any) -> None:
    _set(target, _get(source))


def _get(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, random.Random):
        return generator.getstate()
    state = generator.bit_generator.state if hasattr(generator, "bit_generator") else generator.get_state(legacy=False)
    return json.dumps(state, default=lambda array: array.tolist())


def _set(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(state.cpu())
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    elif hasattr(generator, "bit_generator"):
        generator.bit_generator.state = json.loads(state)
    else:
        generator.set_state(json.loads(state))

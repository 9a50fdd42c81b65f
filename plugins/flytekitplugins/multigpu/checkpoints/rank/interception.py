"""Stepping in where a training library has no hook."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def intercepted(owner: object, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Calls of this one object's method go to `wrapper`, with the method as its first argument."""
    if not hasattr(owner, name):
        raise RuntimeError(
            f"{type(owner).__module__}.{type(owner).__name__} has no `{name}` in this release, so a resumed run could "
            "differ from an undisturbed one. Use a release that docs/libraries.md names, or checkpoints.save"
        )
    own = vars(owner).get(name)
    vars(owner)[name] = functools.partial(wrapper, getattr(owner, name))
    try:
        yield
    finally:
        del vars(owner)[name]
        if own is not None:
            vars(owner)[name] = own

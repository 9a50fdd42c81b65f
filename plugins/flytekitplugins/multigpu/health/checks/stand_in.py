"""A rank's variables, for importing a module that reads them where there is no rank yet."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import TypeVar

from .base import Context

T = TypeVar("T")


def load(importing: Callable[[], T], context: Context) -> T:
    """First as the only rank, so that a module which joins its group at once does not wait for others."""
    try:
        with _set(_variables(context.launcher, 1, 1)):
            return importing()
    except (Exception, SystemExit):
        if context.pods * context.ranks > 1:  # The module may insist on the job's size.
            with (
                contextlib.suppress(Exception, SystemExit),
                _set(_variables(context.launcher, context.pods, context.ranks)),
            ):
                return importing()
        raise


def _variables(launcher: str, pods: int, slots: int) -> dict[str, str]:
    values: dict[str, object] = {}
    if launcher == "torch":
        values = dict.fromkeys(["RANK", "LOCAL_RANK", "GROUP_RANK", "ROLE_RANK", "MASTER_PORT"], 0)
        values |= {"WORLD_SIZE": pods * slots, "ROLE_WORLD_SIZE": pods * slots, "LOCAL_WORLD_SIZE": slots}
        values |= {"GROUP_WORLD_SIZE": pods, "ROLE_NAME": "default", "MASTER_ADDR": "127.0.0.1"}
        values |= {"TORCHELASTIC_RESTART_COUNT": 0, "TORCHELASTIC_MAX_RESTARTS": 0, "TORCHELASTIC_RUN_ID": "none"}
        values |= {"TORCHELASTIC_USE_AGENT_STORE": False, "TORCHELASTIC_ERROR_FILE": os.devnull}
    elif launcher == "horovod":
        values = dict.fromkeys(["HOROVOD_RANK", "HOROVOD_LOCAL_RANK", "HOROVOD_CROSS_RANK"], 0)
        values |= {"HOROVOD_SIZE": pods * slots, "HOROVOD_LOCAL_SIZE": slots, "HOROVOD_CROSS_SIZE": pods}
        values |= {"HOROVOD_HOSTNAME": "localhost"}
    return {name: str(value) for name, value in values.items()}


@contextlib.contextmanager
def _set(variables: dict[str, str]) -> Iterator[None]:
    """The check itself is no rank, and sees the pod's own values again."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)

"""In a rank: lets code join its group at an address of its own choice, and as often as it likes.

Under `torchrun`'s variables no rank hosts a store. So ranks wait for ever at any address but the agent's, and a second
group reads the addresses that the first has left there.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import wrapt

_USE_AGENT_STORE = "TORCHELASTIC_USE_AGENT_STORE"
# Each launcher gives its ranks another value.
_LAUNCHER_VARIABLE = "TORCHELASTIC_ERROR_FILE"


@dataclass(frozen=True)
class _Job:
    address: str
    port: int
    world_size: int
    launcher: str
    rank_pid: int

    def __reduce__(self) -> tuple[Any, ...]:
        """A process that multiprocessing spawns installs the hooks as it reads its first message."""
        return _install, tuple(vars(self).values())


def install() -> None:
    """Called before the task's code can change the variables."""
    address, port, size = (os.environ[name] for name in ("MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE"))
    _install(address, int(port), int(size), os.environ[_LAUNCHER_VARIABLE], os.getpid())


def _install(*fields: Any) -> None:
    job = _Job(*fields)

    def hook_stores(module: Any) -> None:
        module._create_c10d_store = functools.partial(_create_store, job, module._create_c10d_store)

    def hook_spawning(module: Any) -> None:
        prepare = module.get_preparation_data
        module.get_preparation_data = lambda name: {**prepare(name), __name__: job}

    wrapt.register_post_import_hook(hook_stores, "torch.distributed.rendezvous")
    wrapt.register_post_import_hook(hook_spawning, "multiprocessing.spawn")


def _create_store(job: _Job, create: Any, host: str, port: int, rank: int, size: int, *args: Any, **kwargs: Any) -> Any:
    if os.environ.get(_USE_AGENT_STORE) != "True" or os.environ.get(_LAUNCHER_VARIABLE) != job.launcher:
        return create(host, port, rank, size, *args, **kwargs)  # The code has taken charge of its stores.
    is_group = _is_making_a_group()
    if port != job.port and not (is_group and size == job.world_size and os.getpid() == job.rank_pid):
        with _as_without_a_launcher():
            return create(host, port, rank, size, *args, **kwargs)
    store = create(job.address, job.port, rank, size, *args, **kwargs)
    if not is_group:
        return store
    # Counted in the store, since a rank may leave each joining to a new child process.
    number = store.add(f"flyte-multigpu/joined/{size}/{rank}", 1)
    if number == 1 and size == job.world_size:  # The only one that a process without these hooks can share.
        return store
    return sys.modules["torch.distributed"].PrefixStore(f"flyte-multigpu/group/{size}/{number}", store)


def _is_making_a_group() -> bool:
    """RPC and other users of a rendezvous keep their keys apart by themselves, and may be on a few ranks only."""
    callers = (
        (frame.f_globals.get("__name__"), frame.f_code.co_name) for frame, _ in traceback.walk_stack(sys._getframe())
    )
    return ("torch.distributed.distributed_c10d", "init_process_group") in callers


@contextlib.contextmanager
def _as_without_a_launcher() -> Iterator[None]:
    """The first rank of that world then hosts the store."""
    os.environ[_USE_AGENT_STORE] = "False"
    try:
        yield
    finally:
        os.environ[_USE_AGENT_STORE] = "True"

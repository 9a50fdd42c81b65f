"""Writes and loads what `checkpoints.steps` was given.

Sharded tensors, and those that are equal on all ranks, go through torch.distributed.checkpoint. All else is each rank's
own, so code that splits a model by hand, or keeps statistics for each rank, gets back what each rank had.
"""

from __future__ import annotations

import copy
import hashlib
import pickle
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from torch.distributed.checkpoint import state_dict_loader, state_dict_saver
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter
from torch.distributed.tensor import DTensor

from ..rank.training.choosing import Snapshot
from ..rank.training.peers import Peers
from .values import Values, has_state

_METADATA = ".metadata"
# A prime, so that it does not line up with a tensor's own rows.
_CHECKSUM_WIDTH = 1021

Where = tuple[Any, ...]


@dataclass(frozen=True)
class _Shared:
    """Stands for a tensor that torch.distributed.checkpoint has. Stored snapshots name this class."""

    key: str
    shape: tuple[int, ...]
    dtype: torch.dtype


class State:
    def __init__(self, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            if not (isinstance(value, dict) or has_state(value)):
                raise TypeError(
                    f"checkpoints.steps cannot restore {name}, a {type(value).__name__}. Give it objects with "
                    f'state_dict and load_state_dict, and put plain values into a dict, as in values={{"{name}": ...}}'
                )
        self.values = {
            name: Values(name, value) if isinstance(value, dict) else _unwrapped(value)
            for name, value in values.items()
        }
        self.optimizers = [value for value in values.values() if isinstance(value, torch.optim.Optimizer)]

    def has_gradients(self) -> bool:
        groups = (group for optimizer in self.optimizers for group in optimizer.param_groups)
        return any(parameter.grad is not None for group in groups for parameter in group["params"])

    def write(self, folder: Path, peers: Peers, own: object) -> None:
        """Every rank calls it."""
        with peers.before_gather():
            states = {name: value.state_dict() for name, value in self.values.items()}
            tensors = {_key(where): tensor for where, tensor in _tensors_in(states).items()}
            plain = {key: tensor for key, tensor in tensors.items() if _can_be_shared(tensor)}
            own_sums = _checksums(plain) if peers.size > 1 else dict.fromkeys(plain, 0)
        sums = peers.gather(own_sums)
        sharded = {key for key, tensor in tensors.items() if isinstance(tensor, DTensor)}
        shared = sharded | {key for key, value in sums[0].items() if all(each.get(key) == value for each in sums)}

        def stand_in(where: Where, leaf: Any) -> Any:
            is_shared = isinstance(leaf, torch.Tensor) and _key(where) in shared
            return _Shared(_key(where), tuple(leaf.shape), leaf.dtype) if is_shared else leaf

        if shared and (sharded or peers.rank == 0):
            _write_shared({key: tensors[key] for key in tensors if key in shared}, folder, alone=not sharded)
        saved = {"states": _mapped(states, stand_in), "own": own}
        torch.save(saved, folder / f"rank-{peers.rank}.pt", pickle_module=cloudpickle, pickle_protocol=4)

    def load(self, snapshot: Snapshot, peers: Peers) -> Any:
        """Every rank calls it. Returns what `write` was given as `own`."""
        file = f"rank-{peers.rank % snapshot.record.world}.pt"
        snapshot.fetch({file, _METADATA} & set(snapshot.record.files))
        saved = torch.load(snapshot.folder / file, map_location="cpu", weights_only=False, pickle_module=pickle)
        if missing := self.values.keys() - saved["states"].keys():
            raise ValueError(
                f"The checkpoint of step {snapshot.record.step} has no {', '.join(sorted(missing))}. "
                f"Give checkpoints.steps only what it had then: {', '.join(saved['states'])}"
            )
        present = {name: value.state_dict() for name, value in self.values.items()}
        templates, targets = _tensors_in(present), {}

        def make_room(where: Where, leaf: Any) -> Any:
            template = templates.get(where)
            if isinstance(leaf, _Shared):
                if template is not None and isinstance(self.values[where[0]], Values):
                    template = torch.empty_like(template)  # The loop may have replaced that one.
                targets[leaf.key] = _target(leaf, template, self._parameter_for(where))
                return targets[leaf.key]
            # A dict's tensors go back to their device.
            return leaf.to(template.device) if isinstance(leaf, torch.Tensor) and template is not None else leaf

        if snapshot.record.world != peers.size:
            self._refuse_weights_of_one_rank(saved["states"], snapshot.record.world, peers.size)
        states = _mapped({name: saved["states"][name] for name in self.values}, make_room)
        if _METADATA in snapshot.record.files:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "torch.distributed is disabled")
                state_dict_loader.load(targets, storage_reader=_FetchingReader(snapshot), no_dist=True)
        for name, value in sorted(self.values.items(), key=lambda item: _loading_order(item[1])):
            value.load_state_dict(states[name])
        return saved["own"]

    def _parameter_for(self, where: Where) -> torch.Tensor | None:
        """An optimizer has no state before its first step, and shards it as it does the parameter."""
        value = self.values[where[0]]
        if not (isinstance(value, torch.optim.Optimizer) and len(where) > 3 and where[1] == "state"):
            return None
        parameters: list[torch.Tensor] = [each for group in value.param_groups for each in group["params"]]
        return parameters[where[2]] if isinstance(where[2], int) and where[2] < len(parameters) else None

    def _refuse_weights_of_one_rank(self, states: Mapping[str, Any], before: int, now: int) -> None:
        for name, value in self.values.items():
            for key, _ in value.named_parameters() if isinstance(value, torch.nn.Module) else ():
                if isinstance(tensor := states[name].get(key), torch.Tensor) and _can_be_shared(tensor):
                    raise RuntimeError(
                        f"{name}.{key} differed between the {before} ranks that saved it, and is no DTensor, so it "
                        f"cannot be shared out among {now}. Give nnodes one number, with spares if pods get lost"
                    )


class _FetchingReader(FileSystemReader):
    """A pod gets only the files that hold its own shards."""

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__(snapshot.folder)
        self._snapshot = snapshot

    def read_data(self, plan: Any, planner: Any) -> Any:
        self._snapshot.fetch({self.storage_data[item.storage_index].relative_path for item in plan.items})
        return super().read_data(plan, planner)


def _write_shared(tensors: dict[str, torch.Tensor], folder: Path, *, alone: bool) -> None:
    # A snapshot has to outlast the ranks, and not the node, so it need not reach the disk.
    writer = FileSystemWriter(folder, sync_files=False)
    planner = DefaultSavePlanner(flatten_state_dict=False, dedup_save_to_lowest_rank=True)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            state_dict_saver.save(tensors, storage_writer=writer, planner=planner, no_dist=alone)
    except CheckpointException as error:  # It is no Exception.
        raise next(iter(error.failures.values()))[0] from error


def _unwrapped(value: Any) -> Any:
    """So that the names are the same with and without DDP or torch.compile."""
    if isinstance(value, torch.nn.parallel.DistributedDataParallel):
        return _unwrapped(value.module)
    return _unwrapped(value._orig_mod) if isinstance(value, torch.nn.Module) and hasattr(value, "_orig_mod") else value


def _loading_order(value: object) -> int:
    return 0 if isinstance(value, torch.nn.Module) else 1 if isinstance(value, torch.optim.Optimizer) else 2


def _mapped(tree: Any, change: Callable[[Where, Any], Any], where: Where = ()) -> Any:
    """Keeps each dict's class and attributes, in which a module notes its version."""
    if isinstance(tree, dict):
        changed = copy.copy(tree)
        for key, value in tree.items():
            changed[key] = _mapped(value, change, (*where, key))
        return changed
    if type(tree) in (list, tuple) and tree and isinstance(tree[0], torch.Tensor | _Shared | dict | list | tuple):
        return type(tree)(_mapped(value, change, (*where, number)) for number, value in enumerate(tree))
    return change(where, tree)


def _tensors_in(tree: Any) -> dict[Where, torch.Tensor]:
    found: dict[Where, torch.Tensor] = {}
    _mapped(tree, lambda where, leaf: found.setdefault(where, leaf) if isinstance(leaf, torch.Tensor) else leaf)
    return found


def _key(where: Where) -> str:
    return ".".join(map(str, where))


def _can_be_shared(tensor: torch.Tensor) -> bool:
    is_dense = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return is_dense and not tensor.is_quantized and tensor.ndim > 0 and tensor.numel() > 0


def _checksums(tensors: Mapping[str, torch.Tensor]) -> dict[str, Any]:
    """Of the bits, so that they are equal on any hardware."""
    sums = {}
    for key, tensor in tensors.items():
        data = tensor.detach().reshape(-1).view(torch.uint8)
        is_aligned = data.numel() % 4 == 0 and data.storage_offset() % 4 == 0
        words = data.view(torch.int32) if is_aligned else data
        # By row and by column, since ranks may have the same values in other places, as with masks and counts.
        whole = len(words) - len(words) % _CHECKSUM_WIDTH
        table = words[:whole].view(-1, _CHECKSUM_WIDTH)
        sums[key] = torch.cat([*(table.sum(side, dtype=torch.int32) for side in (0, 1)), words[whole:].int()])
    return {key: (tensors[key].shape, hashlib.sha256(each.cpu().numpy().data).digest()) for key, each in sums.items()}


def _target(shared: _Shared, template: torch.Tensor | None, parameter: torch.Tensor | None) -> torch.Tensor:
    if template is not None and (tuple(template.shape), template.dtype) == (shared.shape, shared.dtype):
        return template
    if parameter is not None and tuple(parameter.shape) == shared.shape:
        return torch.empty_like(parameter, dtype=shared.dtype)
    return torch.empty(shared.shape, dtype=shared.dtype, device="cpu")

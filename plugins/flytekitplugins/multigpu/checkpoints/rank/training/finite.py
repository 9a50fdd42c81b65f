"""Keeps weights that have become NaN or infinite out of the checkpoints."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import torch

from ....protocol.failure import name_ranks, name_some

_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128)


class Weights:
    """Parameters only. Buffers and an optimizer's state hold infinities rightly, as after a step that was skipped."""

    def __init__(self, owners: Iterable[object], finite_at: int | None = None) -> None:
        """Of `owners`, it looks at the modules and the optimizers."""
        self._owners = list(owners)
        self.finite_at = finite_at
        """The last step at which they were saved, if the caller keeps track of that."""
        # As with a mask, or a parameter that is never used.
        self._from_the_start = {(name, bool(tensor.isnan().any())) for name, tensor in self._not_finite()}

    def spoilt(self) -> list[str]:
        """The names of this rank's parameters that have become so."""
        found = [(name, bool(tensor.isnan().any())) for name, tensor in self._not_finite()]
        return [name for name, has_nan in found if (name, has_nan) not in self._from_the_start]

    def require_finite(self, step: int, spoilt_by_rank: Sequence[Sequence[str]], unit: str = "step") -> None:
        """Raises FloatingPointError, alike on every rank."""
        if ranks := [rank for rank, names in enumerate(spoilt_by_rank) if names]:
            where = f" on {name_ranks(ranks)}" if len(ranks) < len(spoilt_by_rank) else ""
            before = "" if self.finite_at is None else f", and that of {unit} {self.finite_at} stands"
            raise FloatingPointError(
                f"After {unit} {step}, {name_some(spoilt_by_rank[ranks[0]])} held NaN or infinite values{where}. "
                f"That state was not saved{before}. Look at the data, the learning rate and the loss scale"
            )

    def size(self, *, with_frozen: bool) -> int:
        """Of this rank's share, in bytes."""
        return sum(tensor.nbytes for _, tensor in self._tensors(with_frozen=with_frozen))

    def device(self) -> torch.device | None:
        return next((tensor.device for _, tensor in self._tensors() if tensor.is_cuda), None)

    def _not_finite(self) -> list[tuple[str, torch.Tensor]]:
        tensors = list(self._tensors())
        # One pass with no copy. The norm of finite values can overflow, so it only clears them.
        if not tensors or torch.nn.utils.get_total_norm([tensor for _, tensor in tensors]).isfinite():
            return []
        return [(name, tensor) for name, tensor in tensors if not tensor.isfinite().all()]

    def _tensors(self, *, with_frozen: bool = True) -> Iterator[tuple[str, torch.Tensor]]:
        named: dict[int, tuple[str, torch.Tensor]] = {}
        for owner in self._owners:
            if isinstance(owner, torch.nn.Module):
                named |= {id(parameter): (name, parameter) for name, parameter in owner.named_parameters()}
            elif isinstance(owner, torch.optim.Optimizer):
                for number, parameter in enumerate(each for group in owner.param_groups for each in group["params"]):
                    named.setdefault(id(parameter), (f"the optimizer's parameter {number}", parameter))
        for name, parameter in named.values():
            if not torch.nn.parameter.is_lazy(parameter) and (with_frozen or parameter.requires_grad):
                # DeepSpeed's shard, or a DTensor's.
                tensor = getattr(parameter, "ds_tensor", getattr(parameter, "_local_tensor", parameter)).data
                if type(tensor) is torch.Tensor and tensor.dtype in _TYPES and not tensor.is_meta:
                    yield name, tensor

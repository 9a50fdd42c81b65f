"""The model's weights in a snapshot of the Trainer."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import safetensors
import torch
import transformers
from transformers import trainer_utils

_FILE = "pytorch_model.bin"
_METHODS = ("save_model", "_save", "_load_from_checkpoint")


def write(trainer: Any, folder: Path, own: Path | None) -> None:
    """Unless the user's checkpoint `own` has them."""
    if not _loads_a_plain_state_dict(trainer):
        if own is None:
            with trainer_utils.suppress_progress_bars():
                trainer.save_model(str(folder), _internal_call=True)
    elif trainer.args.process_index == 0:
        # `save_model` would add the tokenizer. It also renames some models' weights, which a resume then leaves out.
        state = trainer.model.state_dict()
        if own is None or not _names_in(own) <= state.keys():
            torch.save(state, folder / _FILE)


def supersede(snapshot: Path, file: Path) -> bool:
    """Whether the snapshot's weights take the place of that file of the user's checkpoint."""
    return (snapshot / _FILE).exists() and ".safetensors" in file.name


def _loads_a_plain_state_dict(trainer: Any) -> bool:
    is_stock = all(getattr(type(trainer), name) is getattr(transformers.Trainer, name) for name in _METHODS)
    is_split = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled or hasattr(trainer.model, "peft_config")
    return is_stock and not is_split and all(type(each.data) is torch.Tensor for each in trainer.model.parameters())


def _names_in(checkpoint: Path) -> set[str]:
    names = set()
    for file in checkpoint.glob("*.safetensors"):
        with safetensors.safe_open(file, "pt") as opened:
            names.update(opened.keys())
    return names

"""What a `State` of elastic Horovod has committed, in a form that another process can restore."""

from __future__ import annotations

import dis
import inspect
import pickle
from collections.abc import Collection
from pathlib import Path
from typing import Any, BinaryIO

_HOROVODS_SAVED_VALUES = "_saved_state"


def set_by_save(state: Any) -> set[str]:
    """The attributes that its `save` methods assign to. What they assign may be the same object as before."""
    methods = filter(inspect.isfunction, (vars(kind).get("save") for kind in type(state).__mro__))
    return {step.argval for method in methods for step in dis.get_instructions(method) if step.opname == "STORE_ATTR"}


def take(state: Any, attributes: Collection[str]) -> dict[str, Any]:
    """Right after `state.save()`, which has set `attributes`. Later training does not change the result."""
    import cloudpickle

    own = {name: value for name, value in vars(state).items() if name in attributes or name.startswith("_saved")}
    values = own.pop(_HOROVODS_SAVED_VALUES, {})
    if not own and not type(state).save.__module__.startswith("horovod."):
        raise TypeError(f"{type(state).__name__}.save() sets no attribute, so what it saves cannot be found")
    # A copy of a scheduler would drive a copy of the optimizer.
    stateful = {name: value.state_dict() for name, value in values.items() if _is_stateful(value)}
    plain = {name: value for name, value in values.items() if name not in stateful}
    # Horovod's handlers make a deep copy at each commit, which can be written at leisure. Nothing else is copied.
    copies: dict[str, Any] = {}
    custom: dict[str, Any] = {}
    for name, handler in getattr(state, "_handlers", {}).items():
        saved = {key: value for key, value in vars(handler).items() if key != "value"}
        (copies if type(handler).__module__.startswith("horovod.") else custom)[name] = saved
    return {"objects": cloudpickle.dumps((own, plain, stateful, custom)), "copies": copies}


def size(saved: object) -> int:
    """Roughly, in bytes."""
    if isinstance(saved, dict):
        return sum(map(size, saved.values()))
    return len(saved) if isinstance(saved, bytes) else getattr(saved, "nbytes", 0)


def dump(saved: dict[str, Any], file: BinaryIO) -> None:
    import torch

    torch.save(saved, file, pickle_protocol=pickle.HIGHEST_PROTOCOL)


def restore(state: Any, path: Path) -> set[str]:
    """Returns the attributes that it has set."""
    import torch

    saved = torch.load(path, map_location="cpu", weights_only=False)
    own, plain, stateful, custom = pickle.loads(saved["objects"])
    vars(state).update(own)
    for name, values in stateful.items():
        plain[name] = getattr(state, name)
        plain[name].load_state_dict(values)
    if hasattr(state, _HOROVODS_SAVED_VALUES):
        setattr(state, _HOROVODS_SAVED_VALUES, plain)
    for name, values in {**saved["copies"], **custom}.items():
        vars(state._handlers[name]).update(values)
    state.restore()
    state.save()  # An optimizer takes over the tensors that it loads, and would train the saved copy too.
    return set(own)


def _is_stateful(value: object) -> bool:
    return not isinstance(value, type) and hasattr(value, "state_dict") and hasattr(value, "load_state_dict")

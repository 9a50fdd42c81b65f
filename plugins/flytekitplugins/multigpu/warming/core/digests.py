"""Sums up what a module holds once it has loaded. If two processes get the same, its import kept nothing of either.

That shows a kept process id, directory, time or random number, and a function that the user's code put in its way.
"""

from __future__ import annotations

import _random
import functools
import re
import sys
import zlib
from importlib.machinery import ModuleSpec
from pathlib import PurePath
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

from ...system import frames
from .messages import FAILED, USERS_OWN

_PLAIN = (str, bytes, int, float, bool, type(None))
_MOST_ITEMS = 16
_DEPTH = 2
_PLUGIN = __name__.partition(".warming.")[0]
# They differ between processes, and nothing that a task computes depends on them. Each fork seeds the generators anew.
_HARMLESS = {
    "datasets.fingerprint": ("fingerprint_rng",),
    "huggingface_hub.hf_file_system": ("hffs",),
    "numpy.random.mtrand": ("_rand",),
    "pydantic._internal._known_annotated_metadata": ("c",),
    "rich": ("_IMPORT_CWD",),
    "sympy.core.random": ("rng", "_assumptions_rng"),
    "transformers.models.auto.tokenization_auto": ("model_type",),
    "transformers.utils.auto_docstring": ("PATH_TO_TRANSFORMERS",),
    "transformers.utils.hub": ("SESSION_ID",),
}
# An object's address, and the random end of a name that only has to be unique within its process.
_NOISE = re.compile(r" at 0x[0-9a-f]+|(?<=[a-z][_-])[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def is_users(spec: ModuleSpec) -> bool:
    """Whatever is outside Python's and pip's folders, so an editable install too."""
    places = [spec.origin] if spec.has_location else [f"{each}/" for each in spec.submodule_search_locations or ()]
    return bool(places) and all(_is_users_file(str(place)) for place in places)


def digest(spec: ModuleSpec) -> str:
    if is_users(spec):
        return USERS_OWN
    if (module := sys.modules.get(spec.name)) is None:
        return FAILED
    skipped = _HARMLESS.get(spec.name, ())
    entries = [
        f"{name}={_describe(value, _DEPTH)}"
        for name, value in _attributes(module).items()
        if not (str(name).startswith("__") or name in skipped or _is_module(value))
    ]
    text = _NOISE.sub("", "\n".join([str(spec.origin), *sorted(entries)]))
    return f"{zlib.crc32(text.encode(errors='replace')):08x}"


@functools.cache
def _is_users_file(file: str) -> bool:
    return not file.startswith("<") and frames.ownership(file) == 2


def _is_module(value: object) -> bool:
    """Which submodules a package has depends on the order of imports. This package's hooks also stand in for some."""
    return issubclass(type(value), ModuleType) or (
        str(type(value).__module__).startswith(_PLUGIN) and not callable(value)
    )


def _attributes(owner: object) -> dict[Any, Any]:
    """Runs none of the owner's code, which for a lazy object would load it."""
    try:
        return dict(object.__getattribute__(owner, "__dict__"))
    except (AttributeError, TypeError):
        return {}


def _describe(value: Any, depth: int) -> str:
    kind = type(value)
    if kind is FunctionType:
        return "the user's" if _is_users_file(value.__code__.co_filename) else value.__name__
    if kind in _PLAIN:
        return hex(value) if kind is int else repr(value)
    if issubclass(kind, type):
        return str(vars(type)["__qualname__"].__get__(value))
    if issubclass(kind, PurePath):
        return str(value)
    if issubclass(kind, _random.Random):
        return str(hash(_random.Random.getstate(value)))
    if kind.__module__ == "numpy.random._generator":
        return str(value.bit_generator.state)
    if kind.__module__ == "numpy.random.mtrand":
        return str(value.get_state()[1][:4])
    if kind.__module__ == "uuid":
        return str(value)
    if kind in (list, tuple, dict):
        if not depth or len(value) > _MOST_ITEMS:
            # The size of a registry depends on what else is loaded. That of a copy of the environment does not.
            return str(len(value)) if kind is dict and "PATH" in value else kind.__name__
        return str(sorted(_describe(item, depth - 1) for item in list(value.values() if kind is dict else value)))
    attributes = _attributes(value)
    if callable(value) and (name := attributes.get("__name__") or (kind is type(len) and value.__name__)):
        return str(name)  # The same for a built-in function, and for this package's hook around it.
    # Python's own objects, such as a logger or a finder, change with what else the process has done.
    is_pythons = str(kind.__module__).partition(".")[0] in sys.stdlib_module_names and kind is not SimpleNamespace
    # fsspec's default callback counts the bytes of any transfer, and libraries import it.
    if depth == _DEPTH and not is_pythons and kind.__module__ != "fsspec.callbacks":
        return f"{kind.__name__}{[_describe(each, 0) for each in attributes.values() if type(each) in _PLAIN]}"
    return kind.__name__

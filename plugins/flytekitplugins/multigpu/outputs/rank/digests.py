"""A digest of a dataframe of any library, by which ranks compare theirs without sending them."""

from __future__ import annotations

import hashlib
import pickle
from collections.abc import Sized
from pathlib import Path
from types import SimpleNamespace

from ...checkpoints.core.files import sha256_of
from ...storage import blobs


def digest_of(data: object) -> str | None:
    """`data` is a dataframe or an address. None where nothing can be lost, or nothing can be told."""
    try:
        if isinstance(data, str):
            path = blobs.local_path(data)
            return data if path is None else sha256_of(path) if Path(path).is_file() else None
        if not isinstance(data, Sized) or len(data) == 0:
            return None
        digest = hashlib.sha256()
        pickler = pickle.Pickler(SimpleNamespace(write=lambda part: digest.update(_flat(part))), protocol=5)
        pickler.fast = True  # Or equal strings would differ by whether they are one object.
        pickler.dump(data)
        return digest.hexdigest()
    except Exception:  # It serves only a warning, which is not worth the task's result.
        return None


def _flat(part: bytes) -> memoryview:
    return pickle.PickleBuffer(part).raw()

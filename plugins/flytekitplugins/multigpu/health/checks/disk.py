"""The temporary directory, where inputs, outputs and checkpoints pass through, can be written and has room."""

from __future__ import annotations

import shutil
import tempfile

from ..core.messages import Finding
from .base import GIB, Context, failed, passed, size, warned

_ENOUGH = GIB
_REMEDY = "raise the task's `ephemeral_storage`, or point TMPDIR to a volume."


def check(context: Context) -> Finding:
    directory = "the temporary directory"
    try:
        directory = tempfile.gettempdir()
        with tempfile.TemporaryFile(buffering=0) as file:
            file.write(bytes(4096))
        free = shutil.disk_usage(directory).free
    except OSError as error:
        reason = f"{directory} cannot be written: {error.strerror}"
        return failed(reason, _REMEDY, only_warn=context.occasion == "run")
    if free < _ENOUGH:
        return warned(f"only {size(free)} is free in {directory}", _REMEDY)
    return passed(f"{size(free)} free in {directory}")

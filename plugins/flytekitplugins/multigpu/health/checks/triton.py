"""Triton can compile the C that it needs on first use. torch.compile calls it, and so do some eager operations."""

from __future__ import annotations

import importlib.util
import os
import shutil
import subprocess
import sysconfig
import tempfile

import pynvml

from ..core.messages import Finding
from . import nvml
from .base import Context, passed, skipped, warned

_SOURCE = "#include <Python.h>\nPyObject *nothing(void) { return NULL; }\n"
_REMEDY = "install gcc, libc6-dev and Python's headers (python3-dev) in the image, or set CC."


def check(context: Context) -> Finding:
    if importlib.util.find_spec("triton") is None:
        return skipped("Triton is not installed")
    # An image's build sees no GPU and names no ranks, and is the best moment to hear of this.
    if context.ranks and not _has_gpus():
        return skipped("no GPU is visible")
    if problem := _compile():
        return warned(
            f"Triton cannot compile, so torch.compile and some eager operations will raise: {problem}", _REMEDY
        )
    return passed("it has a C compiler and Python's headers")


def _has_gpus() -> bool:
    try:
        return bool(nvml.visible())
    except (nvml.NoGpus, pynvml.NVMLError) as reason:
        return isinstance(reason, nvml.UnknownOrder)


def _compile() -> str:
    """With the compiler that Triton would choose. Returns what went wrong."""
    compiler = os.environ.get("CC", shutil.which("gcc") or shutil.which("clang"))
    if compiler is None:
        return "neither gcc nor clang is on PATH"
    with tempfile.TemporaryDirectory() as scratch:
        headers, library = sysconfig.get_path("include"), os.path.join(scratch, "trial.so")
        command = [compiler, "-shared", "-fPIC", f"-I{headers}", "-o", library, "-x", "c", "-"]
        try:
            result = subprocess.run(command, input=_SOURCE, capture_output=True, text=True, errors="replace")
        except OSError as error:
            return f"{compiler!r} cannot be run ({error.strerror})"
    if result.returncode == 0:
        return ""
    lines = result.stderr.splitlines() or [f"{compiler} exited with status {result.returncode}"]
    return next((line for line in lines if "error" in line), lines[0])

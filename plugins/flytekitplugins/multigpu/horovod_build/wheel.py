"""Compiles the source package into a wheel."""

from __future__ import annotations

import os
import re
import sys
import sysconfig
import tarfile
from collections.abc import Callable, Mapping
from pathlib import Path

import psutil

from .patches import patch_source
from .steps import BuildLog
from .target import HOROVOD_VERSION, Target

_BYTES_PER_COMPILER = 2 * 2**30
_MAKE_PROGRESS = re.compile(r"\[\s*(\d+)%\]")
# The trace through setuptools would push the compiler's error out of the lines that we show.
_BUILD_WHEEL = """\
import subprocess, sys
from setuptools.build_meta import __legacy__ as backend
try:
    backend.build_wheel(sys.argv[1])
except subprocess.CalledProcessError as error:
    sys.exit(error.returncode)
"""


def default_jobs() -> int:
    return max(1, min(len(os.sched_getaffinity(0)), psutil.virtual_memory().available // _BYTES_PER_COMPILER))


def tool_environment(environ: Mapping[str, str]) -> dict[str, str]:
    """Adds this environment's scripts to PATH, so that `pip install cmake` counts without activation."""
    return {**environ, "PATH": os.pathsep.join([environ.get("PATH", os.defpath), sysconfig.get_path("scripts")])}


def build_environment(target: Target, scratch: Path, jobs: int, environ: Mapping[str, str]) -> dict[str, str]:
    # Stray Horovod settings would change the wheel behind the cache key's back.
    kept = {name: value for name, value in environ.items() if not name.startswith(("HOROVOD_", "CCL_ROOT"))}
    settings = {
        **tool_environment(kept),
        **target.variables,
        **{f"HOROVOD_WITH_{part}": "1" for part in ("PYTORCH", "GLOO")},
        **{f"HOROVOD_WITHOUT_{part}": "1" for part in ("TENSORFLOW", "MXNET", "MPI", "NVTX")},
        "HOROVOD_LOCAL_VERSION": target.version.partition("+")[2],
        "HOROVOD_BUILD_ARCH_FLAGS": target.arch_flags or " ",  # CMake takes an empty value for none given.
        "CMAKE_GENERATOR": "Unix Makefiles",
        "MAKEFLAGS": f"-j{jobs}",
        "PYTHONUNBUFFERED": "1",
    }
    if target.nvcc:
        toolkit = target.nvcc.parent.parent
        settings["HOROVOD_CUDA_HOME"] = str(toolkit)
        # NVIDIA's wheels keep the libraries in lib, and their nvcc looks in lib64.
        for name, directory in {"LIBRARY_PATH": toolkit / "lib", "CMAKE_LIBRARY_PATH": scratch}.items():
            settings[name] = os.pathsep.join(filter(None, [environ.get(name), str(directory)]))
    if target.nccl:
        settings["HOROVOD_GPU_OPERATIONS"] = "NCCL"
        settings["HOROVOD_NCCL_LINK"] = "SHARED"
        settings["HOROVOD_NCCL_INCLUDE"] = str(target.nccl.header.parent)
        settings["HOROVOD_NCCL_LIB"] = str(scratch)
    return settings


def unpack_source(source: Path, scratch: Path) -> Path:
    with tarfile.open(source) as archive:
        archive.extraction_filter = lambda member, path: member  # Its hash is pinned.
        archive.extractall(scratch)
    return scratch / f"horovod-{HOROVOD_VERSION}"


def link_libraries(target: Target, scratch: Path) -> None:
    """CMake looks for unversioned names, which NVIDIA's wheels lack."""
    if target.nccl:
        (scratch / "libnccl.so").symlink_to(target.nccl.library)
    if target.nvcc and (runtime := next(target.nvcc.parent.parent.glob("lib/libcudart.so.*"), None)):
        (scratch / "libcudart.so").symlink_to(runtime)


def build_wheel(
    source: Path, target: Target, scratch: Path, jobs: int, log: BuildLog, say: Callable[[str], None]
) -> Path:
    tree = unpack_source(source, scratch)
    patch_source(tree, target)
    link_libraries(target, scratch)
    reported = 0

    def report_progress(line: str) -> None:
        nonlocal reported
        if (match := _MAKE_PROGRESS.match(line)) and int(match[1]) // 10 > reported // 10:
            reported = int(match[1])
            say(f"  compiling: {reported}%")

    log.run(
        [sys.executable, "-c", _BUILD_WHEEL, scratch / "dist"],
        cwd=tree,
        environ=build_environment(target, scratch, jobs, os.environ),
        on_line=report_progress,
        failure=f"Horovod did not compile against torch {target.torch.version}. "
        "If a compiler was killed, memory ran out: pass --jobs 1. Otherwise see the first error in the log.",
    )
    return next((scratch / "dist").glob("horovod-*.whl"))

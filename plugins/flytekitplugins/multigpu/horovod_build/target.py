"""What Horovod is built for, and the names that tell such builds apart."""

from __future__ import annotations

import hashlib
import importlib.util
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from .errors import HorovodBuildError

HOROVOD_VERSION = "0.28.1"
# Raise this with any change to the patches or the build's settings: it retires cached wheels.
RECIPE = 2
# The same, for a change that no CPU build can notice.
GPU_RECIPE = 1

_BUILD_VARIABLES = ("CC", "CXX", "CXXFLAGS", "LDFLAGS", "HOROVOD_BUILD_CUDA_CC_LIST")
_VECTOR_EXTENSIONS = ("f16c", "avx", "fma")


@dataclass(frozen=True)
class Torch:
    version: str
    commit: str
    directory: str
    cxx_standard: int
    cxx11_abi: bool
    cxx_runtime: str
    cuda_version: str | None
    cuda_home: str | None


@dataclass(frozen=True)
class Nccl:
    header: Path
    library: Path

    @property
    def version(self) -> str:
        header = self.header.read_text(errors="replace")
        return ".".join(re.findall(r"#define\s+NCCL_(?:MAJOR|MINOR|PATCH)\s+(\d+)", header))


@dataclass(frozen=True)
class Target:
    torch: Torch
    arch_flags: str
    variables: Mapping[str, str]
    nvcc: Path | None = None
    nccl: Nccl | None = None

    @property
    def version(self) -> str:
        """The wheel's version. Its local part says what it fits, so an installation describes itself."""
        return self._version("nccl" if self.nccl else "cuda" if self.nvcc else "cpu")

    @property
    def cache_key(self) -> str:
        toolkit = self.nvcc and subprocess.run([self.nvcc, "--version"], capture_output=True, text=True).stdout
        details = [self.version, dict(self.variables), toolkit, self.nccl and self.nccl.version]
        return f"torch{self.torch.version}-{sys.implementation.cache_tag}-{_digest(details)}"

    def is_met_by(self, installed_version: str | None) -> bool:
        # A run-time image has no toolkit; that is no reason to replace a GPU build with a lesser one.
        variants = ["nccl"] if self.nccl else ["nccl", "cuda"] if self.nvcc else ["nccl", "cuda", "cpu"]
        return installed_version in [self._version(variant) for variant in variants]

    def _version(self, variant: str) -> str:
        torch = self.torch
        binary_interface = [
            RECIPE if variant == "cpu" else [RECIPE, GPU_RECIPE],
            [torch.version, torch.commit, torch.cxx_standard, torch.cxx11_abi, torch.cxx_runtime, torch.cuda_version],
            [sysconfig.get_config_var("SOABI"), platform.machine(), platform.libc_ver(), self.arch_flags],
        ]
        return f"{HOROVOD_VERSION}+{variant}.h{_digest(binary_interface)}"


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def inspect_environment() -> tuple[Target, str | None]:
    """Returns the target, and the version of the installed Horovod if it loads."""
    if sys.platform != "linux":
        raise HorovodBuildError("Horovod is built on Linux only. Run this command in the task's image.")
    if importlib.util.find_spec("torch") is None:
        raise HorovodBuildError(
            f"torch is not installed for {sys.executable}, and Horovod is compiled against it. "
            "Install the torch that your tasks use, then run this command again."
        )
    script = Path(__file__).with_name("probe.py").read_text(encoding="utf-8")
    probe = subprocess.run([sys.executable, "-c", script], cwd="/", capture_output=True, text=True)
    if probe.returncode != 0:
        reason = probe.stderr.strip().rpartition("\n")[2] or f"exit status {probe.returncode}"
        raise HorovodBuildError(
            f"torch's extension support cannot be imported ({reason}). Repair that, then run this command again."
        )
    facts = json.loads(probe.stdout.splitlines()[-1])
    return choose_target(Torch(**facts["torch"]), os.environ), facts["horovod"]


def choose_target(torch: Torch, environ: Mapping[str, str]) -> Target:
    nvcc = _find_nvcc(torch, environ) if torch.cuda_version else None
    return Target(
        torch=torch,
        arch_flags=environ.get("HOROVOD_BUILD_ARCH_FLAGS", _native_arch_flags()),
        variables={name: environ[name] for name in _BUILD_VARIABLES if name in environ},
        nvcc=nvcc,
        nccl=_find_nccl(torch, nvcc, environ) if nvcc else None,
    )


def _native_arch_flags() -> str:
    supported = set(Path("/proc/cpuinfo").read_text().split())
    return " ".join(f"-m{name}" for name in _VECTOR_EXTENSIONS if name in supported)


def _first_file(candidates: Iterable[Path]) -> Path | None:
    return next((path for path in candidates if path.is_file()), None)


def _find_nvcc(torch: Torch, environ: Mapping[str, str]) -> Path | None:
    homes = (environ.get("HOROVOD_CUDA_HOME"), torch.cuda_home)
    candidates = [Path(home, "bin", "nvcc") for home in homes if home]
    if on_path := shutil.which("nvcc", path=environ.get("PATH")):
        candidates.append(Path(on_path).resolve())
    return _first_file(candidates)


def _find_nccl(torch: Torch, nvcc: Path, environ: Mapping[str, str]) -> Nccl | None:
    chosen = environ.get("HOROVOD_NCCL_HOME")
    # The wheel beside torch comes first: it is the copy that torch loads into the same process.
    usual = [Path(torch.directory).parent / "nvidia" / "nccl", nvcc.parent.parent, Path("/usr/local"), Path("/usr")]
    for home in [Path(chosen)] if chosen else usual:
        header = home / "include" / "nccl.h"
        library = _first_file(
            home / directory / name
            for directory in ("lib", "lib64", f"lib/{platform.machine()}-linux-gnu")
            for name in ("libnccl.so.2", "libnccl.so")
        )
        if library and header.is_file():
            return Nccl(header, library)
    if chosen:
        raise HorovodBuildError(
            f"HOROVOD_NCCL_HOME={chosen} lacks include/nccl.h or lib/libnccl.so.2. Correct it or unset it."
        )
    return None

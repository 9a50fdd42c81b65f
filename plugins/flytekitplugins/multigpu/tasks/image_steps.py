"""What goes into a task's image, for either SDK's builder."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from urllib.parse import urlsplit

from .. import variables
from ..settings import torch_versions
from ..settings.platform import PREFIX

DISTRIBUTION = "flytekitplugins-multigpu"
DEFAULT_TORCH = "2.13.0"
DEFAULT_CUDA = "13.0"

# Triton compiles C on first use, and without libibverbs and a provider NCCL takes TCP instead of RDMA.
_CUDA_PACKAGES = ("gcc", "libc6-dev", "libibverbs1", "ibverbs-providers")
_HOROVOD_TOOLS = ("build-essential", "cmake")
_HOROVOD_CACHE = "/tmp/horovod-wheels"
_COMMIT_OR_RELEASE = re.compile(r"[0-9a-f]{7,40}|v?\d+(\.\d+)+\S*")


def refuse_bad_versions(torch: object, cuda: object) -> None:
    if not (isinstance(torch, str) and re.fullmatch(r"\d+\.\d+\.\d+", torch)):
        raise ValueError(f'torch must be one version, such as "{DEFAULT_TORCH}", not {torch!r}. `cuda` picks its build')
    if torch_versions.is_too_old(torch):
        raise ValueError(f"torch must be {torch_versions.OLDEST} or later, not {torch}")
    if cuda is not None and not (isinstance(cuda, str) and re.fullmatch(r"\d+\.\d", cuda)):
        raise ValueError(f'cuda must be a version, such as "{DEFAULT_CUDA}", or None for the CPU build, not {cuda!r}')


def system_packages(cuda: str | None, horovod: bool) -> list[str]:
    return [*(_CUDA_PACKAGES if cuda else ()), *(_HOROVOD_TOOLS if horovod else ())]


def index_option(cuda: str | None, torch_index: str | None) -> str:
    """For uv. PyTorch's indexes also hold a few old copies of common packages, at which it would otherwise stop."""
    if torch_index:
        return "--index-strategy unsafe-first-match"
    return f"--torch-backend {'cu' + cuda.replace('.', '') if cuda else 'cpu'}"


def image_with_nvcc(cuda: str) -> str:
    return f"nvidia/cuda:{cuda}.0-devel-ubuntu24.04"


def refuse_other_than_wheel(source: str) -> None:
    if "://" in source or not source.endswith(".whl"):
        raise ValueError(
            f"{DISTRIBUTION} is on no package index, so plugin must be git+<URL>@<commit>, or the path of a wheel "
            "from `pip wheel --no-deps --wheel-dir dist <checkout>`"
        )


def require_wheel(source: str) -> None:
    # A pod imports the module that defines the image, and has no use for the wheel.
    if "FLYTE_INTERNAL_EXECUTION_ID" not in os.environ and not Path(source).is_file():
        raise ValueError(f"There is no {source} in {Path.cwd()}. Build it: pip wheel --no-deps -w dist <checkout>")


def pinned_git_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.password or (parts.username and parts.scheme != "git+ssh"):
        raise ValueError(
            "The plugin's URL holds credentials, which would be stored in the image. "
            "Remove them, and pass a .gitconfig or .netrc through pip_secret_mounts"
        )
    if "@" not in parts.path or not _COMMIT_OR_RELEASE.fullmatch(parts.path.rpartition("@")[2]):
        raise ValueError(
            f"{url} must end in @<commit> or @<release tag>. "
            "An image is rebuilt only when its spec changes, so a branch would leave it stale"
        )
    return url


def horovod_commands(cuda: str | None, index: str | None) -> list[str]:
    index_setting = f"PIP_INDEX_URL={shlex.quote(index)} " if index else ""
    nccl = " --require-nccl" if cuda else ""
    return [
        f"{index_setting}flyte-multigpu install-horovod --cache-dir {_HOROVOD_CACHE}{nccl}",
        f"rm -rf {_HOROVOD_CACHE}",
    ]


def doctor_command(environment: Mapping[str, str]) -> str:
    """Without the fleet's variables: they may name checks and volumes that only a pod has."""
    unset = [f"-u {name}" for name in environment if name.startswith(PREFIX)]
    return " ".join([*(["env", *unset] if unset else []), "flyte-multigpu doctor"])


def environment(defaults: Mapping[str, object], env: Mapping[str, str]) -> dict[str, str]:
    fleet = {PREFIX + name.upper().removeprefix(PREFIX): _as_text(name, value) for name, value in defaults.items()}
    if twice := sorted(fleet.keys() & env.keys()):
        raise ValueError(f"{twice[0]} is in both defaults and env. Keep one of them")
    if problems := variables.problems({**{name: str(value) for name, value in env.items()}, **fleet}):
        raise ValueError(problems[0])
    return {**env, **{name: _quoted(text) for name, text in fleet.items()}}


def _as_text(name: str, value: object) -> str:
    if isinstance(value, timedelta):
        value = value.total_seconds()
    elif isinstance(value, list | tuple):
        value = ",".join(map(str, value))
    if not isinstance(value, str | int | float | os.PathLike) or not str(value).isprintable():
        raise ValueError(f"defaults[{name!r}] must be one line of text, a number, a timedelta or a list, not {value!r}")
    return str(value)


def _quoted(text: str) -> str:
    """The builder writes values into an ENV line as they are."""
    return text if re.fullmatch(r"[\w.,:/+-]+", text) else '"' + re.sub(r'(["$\\])', r"\\\1", text) + '"'

"""An `ImageSpec` with this plugin, a pinned torch, and Horovod if it is wanted."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import urlsplit

from flytekit import ImageSpec

from .. import variables
from ..settings import torch_versions
from ..settings.platform import PREFIX

DISTRIBUTION = "flytekitplugins-multigpu"
DEFAULT_TORCH = "2.13.0"
DEFAULT_CUDA = "13.0"
# flytekit's own uv is too old to choose among torch's builds.
UV_VERSION = "0.13.7"

# Triton compiles C on first use, and without libibverbs and a provider NCCL takes TCP instead of RDMA.
_CUDA_PACKAGES = ("gcc", "libc6-dev", "libibverbs1", "ibverbs-providers")
_HOROVOD_TOOLS = ("build-essential", "cmake")
_HOROVOD_CACHE = "/tmp/horovod-wheels"
_COMMIT_OR_RELEASE = re.compile(r"[0-9a-f]{7,40}|v?\d+(\.\d+)+\S*")
_LOCK_FILES = ("uv.lock", "poetry.lock")


def multigpu_image(
    plugin: str | os.PathLike[str],
    *,
    torch: str = DEFAULT_TORCH,
    cuda: str | None = DEFAULT_CUDA,
    horovod: bool = False,
    torch_index: str | None = None,
    defaults: Mapping[str, object] | None = None,
    **image_spec: Any,
) -> ImageSpec:
    """An image for this package's tasks. Its build ends with `flyte-multigpu doctor`.

    Args:
        plugin: `git+<URL>@<commit or release tag>`, or a wheel's path below the directory that you register from.
        torch: torch's version.
        cuda: The CUDA version of torch's build, or None for the CPU build.
        horovod: Whether to build Horovod, with NCCL unless `cuda` is None.
        torch_index: A package index with that build of torch, in place of PyTorch's own.
        defaults: Fleet defaults, such as `{"TIMEOUT_HANG": "2m"}`. Each becomes a `FLYTE_MULTIGPU_*` variable.
        image_spec: Any field of `ImageSpec`. Lists are added to, and `commands` run before the doctor.

    Raises ValueError for an argument that cannot give a working image.
    """
    _refuse_bad_choices(torch, cuda, image_spec)
    given = ImageSpec(**{"name": "flyte-multigpu", **image_spec, "builder": "default"})
    environment = _environment(defaults or {}, given.env or {})
    index_options, extra_indexes = [], given.pip_extra_index_url
    if torch_index:
        extra_indexes = [torch_index, *(extra_indexes or [])]
        # PyTorch's indexes also hold a few old copies of common packages, at which uv would otherwise stop.
        index_options.append("--index-strategy unsafe-first-match")
    else:
        index_options.append(f"--torch-backend {'cu' + cuda.replace('.', '') if cuda else 'cpu'}")
    pip_extra_args = " ".join([*index_options, *filter(None, [given.pip_extra_args])])

    pin, extra = f"torch=={torch}", "[horovod]" if horovod else ""
    packages, tools, files, commands = [pin], list(_CUDA_PACKAGES if cuda else ()), [], []
    tools += _HOROVOD_TOOLS if horovod else ()
    if (source := os.fspath(plugin)).startswith("git+"):
        packages.append(f"{DISTRIBUTION}{extra} @ {_pinned_git_url(source)}")
        tools.append("git")
    else:
        # The builder copies files only after it has installed `packages`.
        files.append(_wheel(source))
        indexes = [f"--extra-index-url={url}" for url in extra_indexes or []]
        indexes += [f"--index-url={given.pip_index}"] if given.pip_index else []
        commands.append(f"uv pip install {pip_extra_args} {shlex.join([*indexes, f'/root/{files[0]}{extra}', pin])}")
    if horovod:
        commands += _horovod_commands(cuda, given.pip_index)

    def added(ours: list[str], theirs: list[str] | None) -> list[str] | None:
        return list(dict.fromkeys([*ours, *(theirs or [])])) or None

    fields = {
        "name": given.name,
        "builder": "default",
        "base_image": given.base_image or (f"nvidia/cuda:{cuda}.0-devel-ubuntu24.04" if cuda and horovod else None),
        "builder_config": {"uv_image": f"astral/uv:{UV_VERSION}", **(given.builder_config or {})},
        "apt_packages": added(tools, given.apt_packages),
        "packages": added(packages, given.packages),
        "copy": added(files, given.copy),
        "pip_extra_index_url": extra_indexes,
        "pip_extra_args": pip_extra_args,
        "env": environment or None,
        "commands": [*commands, *(given.commands or []), _doctor_command(environment)],
    }
    return ImageSpec(**{**image_spec, **fields})


def _refuse_bad_choices(torch: object, cuda: object, image_spec: Mapping[str, Any]) -> None:
    if not (isinstance(torch, str) and re.fullmatch(r"\d+\.\d+\.\d+", torch)):
        raise ValueError(f'torch must be one version, such as "{DEFAULT_TORCH}", not {torch!r}. `cuda` picks its build')
    if torch_versions.is_too_old(torch):
        raise ValueError(f"torch must be {torch_versions.OLDEST} or later, not {torch}")
    if cuda is not None and not (isinstance(cuda, str) and re.fullmatch(r"\d+\.\d", cuda)):
        raise ValueError(f'cuda must be a version, such as "{DEFAULT_CUDA}", or None for the CPU build, not {cuda!r}')
    if image_spec.get("builder") not in (None, "default"):
        raise ValueError(f"These steps are written for flytekit's default builder, not {image_spec['builder']!r}")
    if Path(image_spec.get("requirements") or "").name in _LOCK_FILES:
        raise ValueError("flytekit cannot add packages to a lock file. Export it to a requirements.txt, and pass that")
    for package in image_spec.get("packages") or []:
        if isinstance(package, str) and re.match(r"torch(?![\w.-])", package.strip(), re.IGNORECASE):
            raise ValueError(f"Remove {package!r} from packages, and give its version as torch=...")


def _pinned_git_url(url: str) -> str:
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


def _wheel(source: str) -> str:
    path = PurePosixPath(Path(source).as_posix())
    if "://" in source or path.suffix != ".whl":
        raise ValueError(
            f"{DISTRIBUTION} is on no package index, so plugin must be git+<URL>@<commit>, or the path of a wheel "
            "from `pip wheel --no-deps --wheel-dir dist <checkout>`"
        )
    if Path(source).is_absolute() or ".." in path.parts or re.search(r"\s", source):
        raise ValueError(
            f"flytekit copies only relative paths without '..' or spaces into an image, not {source!r}. "
            f"Put the wheel below the directory that you register from, as dist/{path.name}"
        )
    # A pod imports the module that defines the image, and has no use for the wheel.
    if "FLYTE_INTERNAL_EXECUTION_ID" not in os.environ and not Path(source).is_file():
        raise ValueError(f"There is no {source} in {Path.cwd()}. Build it: pip wheel --no-deps -w dist <checkout>")
    return str(path)


def _horovod_commands(cuda: str | None, index: str | None) -> list[str]:
    index_setting = f"PIP_INDEX_URL={shlex.quote(index)} " if index else ""
    nccl = " --require-nccl" if cuda else ""
    return [
        f"{index_setting}flyte-multigpu install-horovod --cache-dir {_HOROVOD_CACHE}{nccl}",
        f"rm -rf {_HOROVOD_CACHE}",
    ]


def _doctor_command(environment: Mapping[str, str]) -> str:
    """Without the fleet's variables: they may name checks and volumes that only a pod has."""
    unset = [f"-u {name}" for name in environment if name.startswith(PREFIX)]
    return " ".join([*(["env", *unset] if unset else []), "flyte-multigpu doctor"])


def _environment(defaults: Mapping[str, object], env: Mapping[str, str]) -> dict[str, str]:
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

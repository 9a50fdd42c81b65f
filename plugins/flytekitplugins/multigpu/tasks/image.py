"""An `ImageSpec` with this plugin, a pinned torch, and Horovod if it is wanted."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from flytekit import ImageSpec

from . import image_steps as steps
from .image_steps import DEFAULT_CUDA, DEFAULT_TORCH, DISTRIBUTION

# flytekit's own uv is too old to choose among torch's builds.
UV_VERSION = "0.13.7"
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
    environment = steps.environment(defaults or {}, given.env or {})
    extra_indexes = [torch_index, *(given.pip_extra_index_url or [])] if torch_index else given.pip_extra_index_url
    pip_extra_args = " ".join(filter(None, [steps.index_option(cuda, torch_index), given.pip_extra_args]))

    pin, extra = f"torch=={torch}", "[horovod]" if horovod else "[torch]"
    packages, tools, files, commands = [pin], steps.system_packages(cuda, horovod), [], []
    if (source := os.fspath(plugin)).startswith("git+"):
        packages.append(f"{DISTRIBUTION}{extra} @ {steps.pinned_git_url(source)}")
        tools.append("git")
    else:
        # The builder copies files only after it has installed `packages`.
        files.append(_wheel(source))
        indexes = [f"--extra-index-url={url}" for url in extra_indexes or []]
        indexes += [f"--index-url={given.pip_index}"] if given.pip_index else []
        commands.append(f"uv pip install {pip_extra_args} {shlex.join([*indexes, f'/root/{files[0]}{extra}', pin])}")
    if horovod:
        commands += steps.horovod_commands(cuda, given.pip_index)

    def added(ours: list[str], theirs: list[str] | None) -> list[str] | None:
        return list(dict.fromkeys([*ours, *(theirs or [])])) or None

    fields = {
        "name": given.name,
        "builder": "default",
        "base_image": given.base_image or (steps.image_with_nvcc(cuda) if cuda and horovod else None),
        "builder_config": {"uv_image": f"astral/uv:{UV_VERSION}", **(given.builder_config or {})},
        "apt_packages": added(tools, given.apt_packages),
        "packages": added(packages, given.packages),
        "copy": added(files, given.copy),
        "pip_extra_index_url": extra_indexes,
        "pip_extra_args": pip_extra_args,
        "env": environment or None,
        "commands": [*commands, *(given.commands or []), steps.doctor_command(environment)],
    }
    return ImageSpec(**{**image_spec, **fields})


def _refuse_bad_choices(torch: object, cuda: object, image_spec: Mapping[str, Any]) -> None:
    steps.refuse_bad_versions(torch, cuda)
    if image_spec.get("builder") not in (None, "default"):
        raise ValueError(f"These steps are written for flytekit's default builder, not {image_spec['builder']!r}")
    if Path(image_spec.get("requirements") or "").name in _LOCK_FILES:
        raise ValueError("flytekit cannot add packages to a lock file. Export it to a requirements.txt, and pass that")
    for package in image_spec.get("packages") or []:
        if isinstance(package, str) and re.match(r"torch(?![\w.-])", package.strip(), re.IGNORECASE):
            raise ValueError(f"Remove {package!r} from packages, and give its version as torch=...")


def _wheel(source: str) -> str:
    path = PurePosixPath(Path(source).as_posix())
    steps.refuse_other_than_wheel(source)
    if Path(source).is_absolute() or ".." in path.parts or re.search(r"\s", source):
        raise ValueError(
            f"flytekit copies only relative paths without '..' or spaces into an image, not {source!r}. "
            f"Put the wheel below the directory that you register from, as dist/{path.name}"
        )
    steps.require_wheel(source)
    return str(path)

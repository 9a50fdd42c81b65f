"""A `flyte.Image` with this plugin, a pinned torch, and Horovod if it is wanted."""

from __future__ import annotations

import os
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from . import image_steps as steps
from .image_steps import DEFAULT_CUDA, DEFAULT_TORCH, DISTRIBUTION

if TYPE_CHECKING:
    import flyte

_NAME = "flyte-multigpu"
# The builder gives copied files to this user, whom only its own base image has.
_ADD_USER = "id flyte || useradd --create-home flyte"


def multigpu_flyte2_image(
    plugin: str | os.PathLike[str],
    *,
    torch: str = DEFAULT_TORCH,
    cuda: str | None = DEFAULT_CUDA,
    horovod: bool = False,
    torch_index: str | None = None,
    defaults: Mapping[str, object] | None = None,
    base: flyte.Image | None = None,
    registry: str | None = None,
) -> flyte.Image:
    """As `multigpu_image`, for Flyte 2. Chain `with_pip_packages` and the like onto the result.

    Args:
        plugin: `git+<URL>@<commit or release tag>`, or a wheel's path.
        torch: torch's version.
        cuda: The CUDA version of torch's build, or None for the CPU build.
        horovod: Whether to build Horovod, with NCCL unless `cuda` is None.
        torch_index: A package index with that build of torch, in place of PyTorch's own.
        defaults: Fleet defaults, such as `{"TIMEOUT_HANG": "2m"}`. Each becomes a `FLYTE_MULTIGPU_*` variable.
        base: The image to add to. By default Flyte's own, or NVIDIA's where Horovod needs its compiler.
        registry: Where the image is pushed, if not where `base` or Flyte's config says.

    Raises ValueError for an argument that cannot give a working image.
    """
    import flyte  # Not at the top: `from flytekitplugins.multigpu import *` must work without it.

    steps.refuse_bad_versions(torch, cuda)
    environment = steps.environment(defaults or {}, {})
    source, extras = os.fspath(plugin), "[flyte2,horovod]" if horovod else "[flyte2,torch]"
    pins = [f"torch=={torch}", f"flyte=={flyte.version()}"]
    index_option = steps.index_option(cuda, torch_index)
    is_git = source.startswith("git+")

    if base is None:
        base = (
            flyte.Image.from_base(steps.image_with_nvcc(cuda)) if cuda and horovod else flyte.Image.from_debian_base()
        )
    image = base.clone(name=_NAME, registry=registry, extendable=True).with_commands([_ADD_USER])
    if tools := [*steps.system_packages(cuda, horovod), *(["git"] if is_git else [])]:
        image = image.with_apt_packages(*tools)
    image = image.with_pip_packages(*pins, extra_index_urls=torch_index, extra_args=index_option)
    if is_git:
        requirement = f"{DISTRIBUTION}{extras} @ {steps.pinned_git_url(source)}"
    else:
        steps.refuse_other_than_wheel(source)
        steps.require_wheel(source)
        copied = f"/opt/{_NAME}/{Path(source).name}"
        image, requirement = image.with_source_file(Path(source).absolute(), copied), f"{copied}{extras}"
    indexes = [f"--extra-index-url={torch_index}"] if torch_index else []
    install = f"uv pip install --python $UV_PYTHON {index_option} {shlex.join([*indexes, requirement, *pins])}"
    image = image.with_commands([install, *(steps.horovod_commands(cuda, None) if horovod else [])])
    image = image.with_env_vars(environment) if environment else image
    return image.with_commands([steps.doctor_command(environment)])

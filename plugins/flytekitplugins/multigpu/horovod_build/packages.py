"""Talks to the package index and the environment, through pip or uv."""

from __future__ import annotations

import hashlib
import importlib.metadata
import importlib.util
import os
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path

from .errors import HorovodBuildError
from .steps import BuildLog
from .target import HOROVOD_VERSION

SOURCE_NAME = f"horovod-{HOROVOD_VERSION}.tar.gz"
SOURCE_SHA256 = "92a43f5a94c43907a56805bad15f19700c62ffc83b7ca483f9e104e229f67ef0"

# What Horovod imports, and what its setup.py does.
_REQUIREMENTS = ("cffi", "cloudpickle", "numpy", "packaging", "psutil", "pyyaml", "setuptools", "wheel")
_PIP_NAMES_FOR_UV_SETTINGS = {
    "UV_DEFAULT_INDEX": "PIP_INDEX_URL",
    "UV_INDEX_URL": "PIP_INDEX_URL",
    "UV_EXTRA_INDEX_URL": "PIP_EXTRA_INDEX_URL",
}


def _has_pip() -> bool:
    return importlib.util.find_spec("pip") is not None


def _is_installed(distribution: str) -> bool:
    try:
        importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return False
    return True


def install_command() -> list[str]:
    """Raises `HorovodBuildError` if there is neither pip nor uv."""
    if _has_pip():
        return [sys.executable, "-m", "pip", "install"]
    if uv := shutil.which("uv"):
        return [uv, "pip", "install", "--python", sys.executable]
    raise HorovodBuildError(
        f"{sys.executable} has no pip, and uv is not on PATH. Run `{sys.executable} -m ensurepip`, or install uv."
    )


def missing_requirements() -> list[str]:
    return [name for name in _REQUIREMENTS if not _is_installed(name)]


def install(arguments: list[str], log: BuildLog) -> None:
    log.run(
        [*install_command(), *arguments],
        cwd=Path.cwd(),  # uv reads its project's settings from here.
        failure=f"Installing into {sys.prefix} failed. Check that you may write there and that the index answers.",
    )


def verify_source(source: Path) -> None:
    found = hashlib.sha256(source.read_bytes()).hexdigest()
    if found != SOURCE_SHA256:
        raise HorovodBuildError(
            f"{source} is not Horovod {HOROVOD_VERSION}'s source package: its SHA-256 is {found}, not {SOURCE_SHA256}. "
            "Delete it and download it again."
        )


def download_source(scratch: Path, log: BuildLog) -> Path:
    """Lets pip fetch the source package, so that all of its index, proxy and certificate settings apply."""
    # pip runs setup.py to read the metadata. It checks the pinned hash first, and the variable rules out a compile.
    environ = {**os.environ, "HOROVOD_SKIP_COMPILE": "1"}
    if not _has_pip():
        # uv has no download command, so it fetches a pip for this one use.
        install(["--target", str(scratch / "pip"), "pip"], log)
        environ = {**_index_settings_from_uv(environ), **environ, "PYTHONPATH": str(scratch / "pip")}
    requirement = scratch / "requirement.txt"
    requirement.write_text(f"horovod=={HOROVOD_VERSION} --hash=sha256:{SOURCE_SHA256}\n")
    options = ["--no-deps", "--no-binary=horovod", "--no-build-isolation", "--require-hashes", "--progress-bar=off"]
    log.run(
        [sys.executable, "-m", "pip", "download", *options, "--dest", scratch, "--requirement", requirement],
        cwd=scratch,
        environ=environ,
        failure=f"pip could not download {SOURCE_NAME}. Check pip's index settings, or pass the file with --source.",
    )
    return scratch / SOURCE_NAME


def _index_settings_from_uv(environ: Mapping[str, str]) -> dict[str, str]:
    settings: dict[str, str] = {}
    for uv_name, pip_name in _PIP_NAMES_FOR_UV_SETTINGS.items():
        if environ.get(uv_name):
            settings.setdefault(pip_name, environ[uv_name])
    return settings

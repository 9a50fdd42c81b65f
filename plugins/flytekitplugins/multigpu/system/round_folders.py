"""Folders that a rank's libraries make wherever they like, and that are to go before the next round begins."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
from pathlib import Path

_LINKS = "round-folders"


def register(pod_directory: Path, folder: str | os.PathLike[str]) -> None:
    with contextlib.suppress(OSError):
        (pod_directory / _LINKS).mkdir(exist_ok=True)
        (pod_directory / _LINKS / secrets.token_hex(8)).symlink_to(os.path.abspath(folder))


def remove_all(pod_directory: Path) -> None:
    for link in (pod_directory / _LINKS).glob("*"):
        with contextlib.suppress(OSError):
            shutil.rmtree(link.readlink(), ignore_errors=True)
            link.unlink()

"""File and directory inputs, downloaded once for all the ranks of a pod."""

from __future__ import annotations

import dataclasses
import fcntl
import hashlib
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from flytekit.core.data_persistence import FileAccessProvider
from flytekit.types.directory import FlyteDirectory
from flytekit.types.file import FlyteFile

from .messages import RankAssignment

# A larger input is hard-linked and read-only: a copy for each rank could fill the disk.
MAX_COPIED_BYTES = 256 * 1024 * 1024


def install(assignment: RankAssignment) -> SharedInputs:
    """Called before flytekit's entry point. The task's input values are to be given to the result's `register`."""
    inputs = SharedInputs(Path(assignment.pod_directory, "inputs"))
    if assignment.shares_pod:
        inputs.hook_downloads()
    return inputs


class SharedInputs:
    """Only the task's inputs are shared. Any other object may change between two reads."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._sources: set[str] = set()

    def hook_downloads(self) -> None:
        get_data = FileAccessProvider.get_data

        def get_once(
            access: FileAccessProvider, remote_path: str, local_path: str, is_multipart: bool = False, **kwargs: Any
        ) -> None:
            def download(target: str) -> None:
                get_data(access, remote_path, target, is_multipart, **kwargs)

            if self.covers(remote_path):
                self.fetch(remote_path, Path(local_path), download)
            else:
                download(local_path)

        FileAccessProvider.get_data = get_once

    def register(self, value: Any) -> None:
        if isinstance(value, FlyteFile | FlyteDirectory):
            if source := getattr(value, "remote_source", None):
                self._sources.add(str(source).rstrip("/"))
        elif isinstance(value, dict | list | tuple):
            for item in value.values() if isinstance(value, dict) else value:
                if not isinstance(item, str | int | float):
                    self.register(item)
        elif dataclasses.is_dataclass(value) or hasattr(type(value), "model_fields"):
            self.register(getattr(value, "__dict__", {}))

    def covers(self, uri: str) -> bool:
        path = str(uri).rstrip("/")
        while path and path not in self._sources:
            path = path.rpartition("/")[0]
        return bool(path)

    def fetch(self, uri: str, target: Path, download: Callable[[str], None]) -> None:
        """If the rank that downloads dies, the kernel frees its lock and the next one begins again."""
        entry = self._directory / hashlib.sha256(str(uri).encode()).hexdigest()
        entry.mkdir(parents=True, exist_ok=True)
        complete, inventory = entry / "complete" / "data", entry / "complete" / "inventory"
        with open(entry / "lock", "w") as lock:
            fcntl.lockf(lock, fcntl.LOCK_EX)
            # Root can write through a read-only link, and a restart must not take that for the input.
            if not inventory.exists() or inventory.read_text() != repr(_inventory(complete)):
                shutil.rmtree(complete.parent, ignore_errors=True)
                complete.parent.mkdir()
                download(str(complete))
                inventory.write_text(repr(_inventory(complete)))
            size = sum(size for _, size, _ in _inventory(complete))
        place = shutil.copyfile if size <= MAX_COPIED_BYTES else _link
        if complete.is_dir():
            shutil.copytree(complete, target, copy_function=place, dirs_exist_ok=True)
        elif complete.exists():  # Otherwise an empty directory, which object stores do not have.
            target = target / str(uri).rpartition("/")[2] if target.is_dir() else target
            target.parent.mkdir(parents=True, exist_ok=True)
            place(complete, target)


def _inventory(root: Path) -> list[tuple[str, int, int]]:
    files = (path for path in sorted([root, *root.rglob("*")]) if path.is_file())
    return [(str(file), (status := file.stat()).st_size, status.st_mtime_ns) for file in files]


def _link(source: str | Path, target: str | Path) -> None:
    """The target may exist: each of a rank's DataLoader workers fetches to the same path."""
    draft = f"{target}.{os.getpid()}.draft"
    try:
        os.chmod(source, 0o444)
        os.link(source, draft)
    except OSError:
        shutil.copyfile(source, draft)
    os.replace(draft, target)
    Path(draft).unlink(missing_ok=True)  # Renaming one link of a file onto another leaves both.

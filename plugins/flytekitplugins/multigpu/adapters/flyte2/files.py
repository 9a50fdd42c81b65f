"""`File` and `Dir` in a rank: inputs come once for each pod, and transfers wait out an outage."""

from __future__ import annotations

import asyncio
import functools
import itertools
import os
import random
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import flyte.storage
import wrapt
from flyte.io import Dir, File
from flyte.models import RawDataPath
from flyte.syncify import syncify

from ...outputs.core import records
from ...protocol.rank_messages import RankAssignment
from ...storage import blobs
from ...system import round_folders
from ..shared import pod_inputs
from ..shared.transfers import Transfers
from . import filesystems

Uploaded = tuple[str, str, dict[str, records.Stamp]]
"""A directory, its address, and its files as they were then."""


class RankFiles:
    """Also the `FileTypes` of a return value. The SDK uploads within the task's function, and not after it."""

    classes: tuple[type, ...] = ()

    def __init__(self, assignment: RankAssignment, transfers: Transfers, *, is_local: bool) -> None:
        self._assignment = assignment
        self._transfers = transfers
        self._is_local = is_local
        self._inputs = pod_inputs.PodInputs(*pod_inputs.place_of(assignment))
        self._input_files: set[str] = set()
        self._input_directories: set[str] = set()
        self._uploaded: dict[str, Uploaded] = {}
        self._pid = os.getpid()

    def register_inputs(self, values: dict[str, Any]) -> None:
        for each in pod_inputs.files_in(values, (File, Dir)) if self._assignment.shares_pod else ():
            (self._input_directories if isinstance(each, Dir) else self._input_files).add(each.path.rstrip("/"))

    def directories_in(self, value: Any) -> Iterator[Uploaded]:
        """Those that other ranks may have more files for."""
        return (self._uploaded[each.path] for each in pod_inputs.files_in(value, (Dir,)) if self.path_of(each))

    def path_of(self, value: object) -> str | None:
        if not isinstance(value, File | Dir):
            return None
        path = self._uploaded.get(value.path, ("",))[0]
        return path if os.path.isdir(path) else ""

    def dataset_in(self, value: object) -> None:
        return None

    def drafts_directory(self) -> str:
        return os.devnull

    def working_directory(self) -> None:
        return None

    def hook_transfers(self) -> None:
        get, put, download_sync = flyte.storage.get, flyte.storage.put, File.download_sync

        async def download(from_path: str, to_path: Any = None, recursive: bool = False, **options: Any) -> str:
            async def fetch(target: Any) -> str:
                step = functools.partial(get, from_path, target, recursive, **options)
                return await self._transfers.insist_async("download a file", from_path, step)

            if not to_path or options or not self._is_input(from_path):
                return await fetch(to_path)
            target = Path(to_path)
            if not recursive and (str(to_path).endswith(os.sep) or target.is_dir()):
                target /= Path(from_path).name
            connect = functools.partial(filesystems.connect, anonymous=False)
            version = functools.partial(pod_inputs.version_of, from_path, connect, is_directory=recursive)
            await asyncio.to_thread(self._inputs.fetch, from_path, target, lambda to: asyncio.run(fetch(to)), version)
            return str(target)

        async def upload(from_path: str, to_path: str | None = None, recursive: bool = False, **options: Any) -> str:
            is_joint = recursive and self._assignment.world_size > 1
            path = os.path.abspath(blobs.local_path(str(from_path)) or from_path)
            stamps = records.take_stamps(path) if is_joint else {}
            step = functools.partial(put, from_path, to_path, recursive, **options)
            uri = await self._transfers.insist_async("upload a file", to_path or self._assignment.output_prefix, step)
            if is_joint:
                self._uploaded[uri] = path, uri, stamps
            return uri

        def download_file(file: File[Any], local_path: str | Path | None = None) -> str:
            """The SDK's own does not pass through `get`."""
            if not flyte.storage.is_remote(file.path):
                return download_sync(file, local_path)
            return str(syncify(File.download)(file, local_path))

        vars(flyte.storage).update(get=download, put=upload)
        File.download_sync = download_file  # type: ignore[method-assign,assignment]
        _draw_addresses_apart()
        _copy_to_a_folder_store_too()
        if not self._is_local:  # There, such a path can be the task's output.
            self._remove_downloads_with_the_round()

    def _is_input(self, uri: str) -> bool:
        uri = uri.rstrip("/")
        return uri in self._input_files or any(f"{uri}/".startswith(f"{each}/") for each in self._input_directories)

    def _remove_downloads_with_the_round(self) -> None:
        """The SDK never removes its temporary folders, since it expects the pod to end."""
        random_path = flyte.storage.get_random_local_path

        def registered_path(file_path_or_file_name: Path | str | None = None) -> Path:
            path = random_path(file_path_or_file_name)
            if made := next((each for each in path.parents[:2] if each.name.startswith("flyte-tmp-")), None):
                round_folders.register(Path(self._assignment.pod_directory), made)
            return path

        vars(flyte.storage)["get_random_local_path"] = registered_path


def _copy_to_a_folder_store_too() -> None:
    """As in a local run. The SDK would only point at the file, which may be removed with the round or the pod."""

    def with_destination(
        local_path: str | Path, remote_destination: str | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        raw_data = flyte.ctx().raw_data_path if flyte.ctx() else None
        if remote_destination is None and raw_data and blobs.local_path(raw_data.path):
            remote_destination = raw_data.get_random_remote_path(os.path.basename(os.path.abspath(local_path)))
        return (local_path, remote_destination, *args), kwargs

    def call(method: Any, _: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        args, kwargs = with_destination(*args, **kwargs)
        return method(*args, **kwargs)

    for kind, name in itertools.product((File, Dir), ("from_local", "from_local_sync")):
        wrapt.wrap_function_wrapper(kind, name, call)


def _draw_addresses_apart() -> None:
    """The SDK draws them from `random`. After `random.seed(0)`, all ranks and all rounds would upload to one."""
    draw, drawing = RawDataPath.get_random_remote_path, threading.Lock()

    def draw_unseeded(*args: Any, **kwargs: Any) -> str:
        with drawing:
            state = random.getstate()
            random.seed()
            try:
                return draw(*args, **kwargs)
            finally:
                random.setstate(state)

    RawDataPath.get_random_remote_path = draw_unseeded  # type: ignore[method-assign]

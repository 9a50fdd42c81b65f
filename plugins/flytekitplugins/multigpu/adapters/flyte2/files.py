"""`File` and `Dir` in a rank: inputs come once for each pod, and transfers wait out an outage."""

from __future__ import annotations

import asyncio
import functools
import itertools
import os
import random
import shutil
import threading
from pathlib import Path
from typing import Any

import flyte.storage
import wrapt
from flyte.io import Dir, File
from flyte.models import RawDataPath
from flyte.syncify import syncify

from ...protocol.rank_messages import RankAssignment
from ...storage import blobs
from ...system import round_folders
from ..shared import pod_inputs
from ..shared.transfers import Transfers
from . import filesystems
from .returned_directories import ReturnedDirectories


class RankFiles:
    def __init__(self, assignment: RankAssignment, transfers: Transfers, *, is_local: bool) -> None:
        self._assignment = assignment
        self._transfers = transfers
        self._is_local = is_local
        self._inputs = pod_inputs.PodInputs(*pod_inputs.place_of(assignment))
        self._input_files: set[str] = set()
        self._input_directories: set[str] = set()

    def register_inputs(self, values: dict[str, Any]) -> None:
        for each in pod_inputs.files_in(values, (File, Dir)) if self._assignment.shares_pod else ():
            (self._input_directories if isinstance(each, Dir) else self._input_files).add(each.path.rstrip("/"))

    def hook_transfers(self, directories: ReturnedDirectories) -> None:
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
            version = functools.partial(pod_inputs.version_of, from_path, _filesystem_for, is_directory=recursive)
            await asyncio.to_thread(self._inputs.fetch, from_path, target, lambda to: asyncio.run(fetch(to)), version)
            return str(target)

        async def upload(from_path: str, to_path: str | None = None, recursive: bool = False, **options: Any) -> str:
            path = os.path.abspath(blobs.local_path(str(from_path)) or from_path)
            folder = blobs.local_path(to_path) if to_path else None
            is_new_folder = folder and not os.path.exists(folder)

            async def store() -> str:
                if recursive and is_new_folder:  # fsspec would take a name such as `run[1]` for a pattern.
                    await asyncio.to_thread(
                        shutil.copytree, path, str(folder), dirs_exist_ok=True, ignore_dangling_symlinks=True
                    )
                    return str(to_path)
                step = functools.partial(put, from_path, to_path, recursive, **options)
                uri = to_path or self._assignment.output_prefix
                return await self._transfers.insist_async("upload a file", uri, step)

            if not recursive or self._assignment.world_size == 1:
                return await store()
            return await directories.upload(path, store)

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


def _filesystem_for(uri: str) -> Any:
    """A directory may be fetched file by file, and making a client takes longer than a small download."""
    return _connection(os.getpid(), "/".join(uri.split("/")[:3]))


@functools.cache
def _connection(pid: int, bucket: str) -> Any:
    return filesystems.connect(bucket, anonymous=False)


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

"""The task's inputs, downloaded once for all the ranks of a pod."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from flytekit import FlyteContextManager
from flytekit.bin import entrypoint
from flytekit.core import utils
from flytekit.core.base_task import PythonTask
from flytekit.core.data_persistence import FileAccessProvider
from flytekit.exceptions.user import FlyteUserRuntimeException
from flytekit.types.directory import FlyteDirectory
from flytekit.types.file import FlyteFile

from ...protocol.rank_messages import RankAssignment
from ..shared import input_copies, pod_inputs
from . import torch_inputs


def install(assignment: RankAssignment) -> SharedInputs:
    """Called before flytekit's entry point. The task's input values are to be given to the result's `register`."""
    inputs = SharedInputs(*pod_inputs.place_of(assignment))
    _keep_literals(Path(assignment.pod_directory, "inputs.pb"))
    if assignment.shares_pod:
        inputs.hook_downloads()
        _hook_last_check()
        torch_inputs.install(inputs.sharing)
    return inputs


class SharedInputs(pod_inputs.PodInputs):
    """Only an input's own download is shared."""

    def __init__(self, directory: Path, ranks: int, round: int, rank: int) -> None:
        super().__init__(directory, ranks, round, rank)
        # The address, and the path to which flytekit will download it. None stands for any path.
        self._downloads: set[tuple[str, str | None]] = set()

    def hook_downloads(self) -> None:
        get_data = FileAccessProvider.get_data

        def get_once(
            access: FileAccessProvider, remote_path: str, local_path: str, is_multipart: bool = False, **kwargs: Any
        ) -> None:
            def download(target: str) -> None:
                get_data(access, remote_path, target, is_multipart, **kwargs)

            if self.covers(remote_path, local_path):
                version = functools.partial(stored_version, str(remote_path), is_directory=is_multipart)
                self.fetch(remote_path, Path(local_path), download, version)
            else:
                download(local_path)

        FileAccessProvider.get_data = get_once

    def register(self, value: Any) -> None:
        for file in pod_inputs.files_in(value, (FlyteFile, FlyteDirectory)):
            if source := getattr(file, "remote_source", None):
                self._downloads.add((str(source), str(getattr(file, "_local_path", file.path))))

    @contextlib.contextmanager
    def sharing(self, uri: str) -> Iterator[None]:
        """For an input that flytekit downloads while it converts it."""
        self._downloads.add((uri, None))
        try:
            yield
        finally:
            self._downloads.discard((uri, None))

    def covers(self, uri: str, target: str) -> bool:
        return not self._downloads.isdisjoint({(str(uri), str(target)), (str(uri), None)})


def _keep_literals(kept: Path) -> None:
    """Later rounds read the pod's copy. Connecting to the store for it would be half of a rank's restart."""
    dispatch, load = entrypoint._dispatch_execute, utils.load_proto_from_file

    def load_and_keep(kind: Any, path: str) -> Any:
        utils.load_proto_from_file = load
        literals, draft = load(kind, path), kept.with_suffix(f".{os.getpid()}")
        try:
            os.replace(shutil.copyfile(path, draft), kept)
        except OSError:
            draft.unlink(missing_ok=True)
        return literals

    def dispatch_from_copy(ctx: Any, load_task: Callable[[], Any], source: str, *args: Any, **kwargs: Any) -> Any:
        def load_task_first() -> Any:
            task = load_task()
            utils.load_proto_from_file = load_and_keep  # flytekit's next call of it is for the inputs.
            return task

        if kept.exists():
            return dispatch(ctx, load_task, str(kept), *args, **kwargs)
        return dispatch(ctx, load_task_first, source, *args, **kwargs)

    entrypoint._dispatch_execute = dispatch_from_copy


def _hook_last_check() -> None:
    dispatch_execute = PythonTask.dispatch_execute

    def dispatch_and_check(*args: Any, **kwargs: Any) -> Any:
        outputs = dispatch_execute(*args, **kwargs)
        try:
            input_copies.check_links()
        except OSError as error:
            raise FlyteUserRuntimeException(error) from error
        return outputs

    PythonTask.dispatch_execute = dispatch_and_check


def stored_version(uri: str, *, is_directory: bool) -> str | None:
    filesystem = FlyteContextManager.current_context().file_access.get_filesystem_for_path
    return pod_inputs.version_of(uri, filesystem, is_directory=is_directory)

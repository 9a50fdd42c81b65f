"""Makes flytekit's transfers in a rank wait out an outage of the blob store."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from flytekit.core.data_persistence import FileAccessProvider

from ...storage import blobs
from ..shared.transfers import Transfers


def hook_flytekit(transfers: Transfers, on_upload: Callable[[str, str], None]) -> None:
    """`on_upload` gets the local path and the address, before each try of an upload."""
    get, put = FileAccessProvider.get, FileAccessProvider._put

    async def download(access: FileAccessProvider, from_path: str, *args: Any, **kwargs: Any) -> Any:
        return await transfers.insist_async(
            "download a file", str(from_path), lambda: get(access, from_path, *args, **kwargs)
        )

    async def upload(access: FileAccessProvider, from_path: str, to_path: str, *args: Any, **kwargs: Any) -> Any:
        def try_once() -> Any:
            if local := blobs.local_path(str(from_path)):
                on_upload(str(local), str(to_path))
            return put(access, from_path, to_path, *args, **kwargs)

        return await transfers.insist_async("upload a file", str(to_path), try_once)

    FileAccessProvider.get, FileAccessProvider._put = download, upload

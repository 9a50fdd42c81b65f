"""Azure Blob Storage, by the client that adlfs has set up."""

from __future__ import annotations

import secrets
from typing import Any

from azure.core import MatchConditions
from azure.storage.blob import BlobBlock, ContentSettings

from .bucket import CONNECT_TIMEOUT, SILENCE_TIMEOUT, Bucket, split, split_prefix
from .store import ABSENT, BINARY
from .transfer import MIB, Part, Transfer

_ONE_TRY = {"retry_total": 0, "connection_timeout": CONNECT_TIMEOUT, "read_timeout": SILENCE_TIMEOUT}
# How a hierarchical namespace and adlfs mark a blob that stands for a folder.
_FOLDER_MARKS = {"hdi_isfolder", "is_directory"}


class Azure(Bucket):
    # The client holds what it downloads in one request, and a whole blob that it uploads, in memory.
    download_part_size = 2 * MIB

    def get(self, uri: str) -> tuple[bytes, str]:
        async def get() -> tuple[bytes, str]:
            download = await self._blob(uri).download_blob(**_ONE_TRY)
            return await download.readall(), download.properties.etag

        return self.request(get())

    def put(self, uri: str, data: bytes, content_type: str = "", if_version: str | None = None) -> str:
        return self.request(self._put(uri, data, content_type, if_version))

    def delete(self, uri: str) -> None:
        async def delete() -> None:
            await self._blob(uri).delete_blob(**_ONE_TRY)

        self.request(delete())

    def list(self, prefix: str, *, deep: bool) -> dict[str, int]:
        async def walk() -> dict[str, int]:
            container = self._container(name)
            found = {}
            async for blob in (container.list_blobs if deep else container.walk_blobs)(start, ["metadata"], **_ONE_TRY):
                marks = {key.lower() for key, value in (blob.get("metadata") or {}).items() if value == "true"}
                found[blob.name.removeprefix(start) + ("/" if marks & _FOLDER_MARKS else "")] = blob.get("size") or 0
            return found

        name, start = split_prefix(prefix)
        return self.request(walk())

    def upload(self, transfer: Transfer, uri: str) -> None:
        async def send(part: Part) -> BlobBlock:
            block = f"{token}{part.number:08d}"
            await self._blob(uri).stage_block(block, aiter(part), part.size, **_ONE_TRY)
            return BlobBlock(block)

        async def commit() -> None:
            await self._blob(uri).commit_block_list(blocks, **_ONE_TRY)

        if transfer.size <= MIB // 4:
            self.move(transfer, [transfer.whole()], lambda part: self._put(uri, part.read(), "", None))
            return
        token = secrets.token_hex(20)
        blocks = self.move(transfer, transfer.parts(self.part_size), send)
        self.step(commit)  # Azure has no abort: it drops blocks that are not committed within a week.

    async def size_and_version(self, uri: str) -> tuple[int, str]:
        about = await self._blob(uri).get_blob_properties(**_ONE_TRY)
        return about.size, about.etag

    async def receive(self, uri: str, version: str, part: Part) -> None:
        download = await self._blob(uri).download_blob(part.start, part.size, **_unchanged(version), **_ONE_TRY)
        part.receive(await download.readall())

    async def _put(self, uri: str, data: bytes, content_type: str, if_version: str | None) -> str:
        answer = await self._blob(uri).upload_blob(
            data,
            overwrite=if_version != ABSENT,
            content_settings=ContentSettings(content_type or BINARY),
            **(_unchanged(if_version) if if_version and if_version != ABSENT else {}),
            **_ONE_TRY,
        )
        return str(answer["etag"])

    def _container(self, name: str) -> Any:
        """`name` may be `container@account.dfs.core.windows.net`. As in flytekit, the settings choose the account."""
        return self.filesystem.service_client.get_container_client(name.partition("@")[0])

    def _blob(self, uri: str) -> Any:
        name, key = split(uri)
        return self._container(name).get_blob_client(key)


def _unchanged(version: str) -> dict[str, object]:
    return {"etag": version, "match_condition": MatchConditions.IfNotModified}

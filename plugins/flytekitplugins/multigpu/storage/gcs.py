"""Google Cloud Storage, by its JSON API."""

from __future__ import annotations

import contextlib
import json
from collections.abc import AsyncIterator, Mapping
from typing import Any
from urllib.parse import quote

import aiohttp

from .bucket import CONNECT_TIMEOUT, SILENCE_TIMEOUT, Bucket, split, split_prefix
from .errors import Missing, Refused, Unavailable, for_status, redact
from .store import ABSENT, BINARY
from .transfer import MIB, Part, Transfer

_SEND_MORE = 308


class Gcs(Bucket):
    part_size = 64 * MIB

    def get(self, uri: str) -> tuple[bytes, str]:
        headers, data = self.request(self._call("GET", self._object(uri, "download/"), {"alt": "media"}))
        return data, headers["x-goog-generation"]

    def put(self, uri: str, data: bytes, content_type: str = "", if_version: str | None = None) -> str:
        query = {} if if_version is None else {"ifGenerationMatch": "0" if if_version == ABSENT else if_version}
        with aiohttp.MultipartWriter("related") as body:
            body.append_json({"name": split(uri)[1], "contentType": content_type or BINARY})
            body.append(data, {"Content-Type": content_type or BINARY})
        _, answer = self.request(self._begin(uri, {"uploadType": "multipart", **query}, body))
        return str(json.loads(answer)["generation"])

    def delete(self, uri: str) -> None:
        self.request(self._call("DELETE", self._object(uri)))

    def list(self, prefix: str, *, deep: bool) -> dict[str, int]:
        bucket, start = split_prefix(prefix)
        query = {"prefix": start, **({} if deep else {"delimiter": "/"})}
        found: dict[str, int] = {}
        while True:
            page = json.loads(self.request(self._call_bucket("GET", bucket, "", query))[1])
            found |= {each["name"].removeprefix(start): int(each.get("size", 0)) for each in page.get("items", ())}
            found |= {name.removeprefix(start): 0 for name in page.get("prefixes", ())}
            if not page.get("nextPageToken"):
                return found
            query["pageToken"] = page["nextPageToken"]

    def upload(self, transfer: Transfer, uri: str) -> None:
        async def send_whole(part: Part) -> None:
            headers = {"Content-Type": BINARY, "Content-Length": str(part.size)}
            await self._begin(uri, {"uploadType": "media", "name": split(uri)[1]}, aiter(part), headers)

        async def send(part: Part) -> None:
            extent = f"bytes {part.start}-{part.last}/{transfer.size}"
            headers = {"Content-Range": extent, "Content-Length": str(part.size)}
            async with self._open("PUT", session, {}, aiter(part), headers) as answer:
                if answer.status == _SEND_MORE and answer.headers.get("Range") != f"bytes=0-{part.last}":
                    raise Unavailable("the store kept only some of a part")

        if transfer.size <= self.part_size:
            self.move(transfer, [transfer.whole()], send_whole)
            return
        about = {"name": split(uri)[1], "contentType": BINARY}
        begun, _ = self.step(lambda: self._begin(uri, {"uploadType": "resumable"}, aiohttp.JsonPayload(about)))
        session = begun["Location"]
        try:
            for part in transfer.parts(self.part_size):  # GCS takes them only in order.
                self.move(transfer, [part], send)
        except BaseException as error:
            self.abort(self._call("DELETE", session))
            if isinstance(error, Missing):
                raise Unavailable("the store has dropped the upload") from None
            raise

    async def size_and_version(self, uri: str) -> tuple[int, str]:
        about = json.loads((await self._call("GET", self._object(uri)))[1])
        return int(about.get("size", 0)), str(about["generation"])

    async def receive(self, uri: str, version: str, part: Part) -> None:
        query, headers = {"alt": "media", "ifGenerationMatch": version}, {"Range": f"bytes={part.start}-{part.last}"}
        async with self._open("GET", self._object(uri, "download/"), query, None, headers) as answer:
            async for chunk in answer.content.iter_any():
                part.receive(chunk)

    def _objects(self, bucket: str, service: str) -> str:
        return f"{self.filesystem._location}/{service}storage/v1/b/{quote(bucket, safe='')}/o"

    def _object(self, uri: str, service: str = "") -> str:
        bucket, key = split(uri)
        return f"{self._objects(bucket, service)}/{quote(key, safe='')}"

    async def _begin(
        self, uri: str, query: Mapping[str, str], body: object, headers: Mapping[str, str] = {}
    ) -> tuple[Mapping[str, str], bytes]:
        return await self._call_bucket("POST", split(uri)[0], "upload/", query, body, headers)

    async def _call_bucket(
        self, method: str, bucket: str, service: str, *request: Any
    ) -> tuple[Mapping[str, str], bytes]:
        try:
            return await self._call(method, self._objects(bucket, service), *request)
        except Missing:
            raise Refused(f"there is no bucket named {bucket}") from None

    async def _call(self, method: str, url: str, *request: Any) -> tuple[Mapping[str, str], bytes]:
        async with self._open(method, url, *request) as answer:
            return answer.headers, await answer.read()

    @contextlib.asynccontextmanager
    async def _open(
        self, method: str, url: str, query: Mapping[str, str] = {}, body: object = None, headers: Mapping[str, str] = {}
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        session = await self.filesystem._set_session()
        async with session.request(
            method,
            url,
            params=self.filesystem._get_params(query),
            headers=self.filesystem._get_headers(dict(headers)),
            data=body,
            allow_redirects=method == "GET",
            timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT, sock_read=SILENCE_TIMEOUT),
        ) as answer:
            if answer.status >= 300 and answer.status != _SEND_MORE:
                reason = " ".join((await answer.text(errors="replace")).split())
                with contextlib.suppress(ValueError, LookupError, TypeError):
                    reason = json.loads(reason)["error"]["message"]
                raise for_status(answer.status)(redact(f"{reason[:300] or answer.reason} ({answer.status})"))
            yield answer

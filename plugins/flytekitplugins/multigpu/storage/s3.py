"""S3, and the stores that speak its protocol."""

from __future__ import annotations

from typing import Any

from .bucket import PARTS_PER_PROCESS, SILENCE_TIMEOUT, Bucket, split, split_prefix
from .store import ABSENT
from .transfer import CHUNK_SIZE, Part, Transfer


def configure(filesystem: Any) -> None:
    """For an s3fs file system that has not connected yet. It and botocore would each try five times."""
    filesystem.retries = 1
    filesystem.config_kwargs = {
        "read_timeout": SILENCE_TIMEOUT,
        "max_pool_connections": 2 * PARTS_PER_PROCESS,  # Small requests must not queue behind parts.
        **filesystem.config_kwargs,
        "retries": {"total_max_attempts": 1},
    }


class S3(Bucket):
    def get(self, uri: str) -> tuple[bytes, str]:
        async def get() -> tuple[bytes, str]:
            answer = await self._call("get_object", uri)
            try:
                return await answer["Body"].read(), answer["ETag"]
            finally:
                answer["Body"].close()

        return self.request(get())

    def put(self, uri: str, data: bytes, content_type: str = "", if_version: str | None = None) -> str:
        options = {"ContentType": content_type} if content_type else {}
        if if_version is not None:
            options |= {"IfNoneMatch": "*"} if if_version == ABSENT else {"IfMatch": if_version}
        return str(self.request(self._call("put_object", uri, Body=data, **options))["ETag"])

    def delete(self, uri: str) -> None:
        self.request(self._call("delete_object", uri))

    def list(self, prefix: str, *, deep: bool) -> dict[str, int]:
        bucket, start = split_prefix(prefix)
        options = {"Bucket": bucket, "Prefix": start, **self.filesystem.req_kw, **({} if deep else {"Delimiter": "/"})}
        found: dict[str, int] = {}
        while True:
            page = self.request(self.filesystem._call_s3("list_objects_v2", **options))
            found |= {each["Key"].removeprefix(start): each["Size"] for each in page.get("Contents", ())}
            found |= {each["Prefix"].removeprefix(start): 0 for each in page.get("CommonPrefixes", ())}
            if not page.get("IsTruncated"):
                return found
            options["ContinuationToken"] = page["NextContinuationToken"]

    def upload(self, transfer: Transfer, uri: str) -> None:
        if transfer.size <= self.part_size:
            self.move(transfer, [transfer.whole()], lambda part: self._send("put_object", uri, part))
            return
        upload = {"UploadId": self.step(lambda: self._call("create_multipart_upload", uri))["UploadId"]}
        try:
            answers = self.move(
                transfer,
                transfer.parts(self.part_size),
                lambda part: self._send("upload_part", uri, part, PartNumber=part.number, **upload),
            )
            parts = [{"PartNumber": number, "ETag": answer["ETag"]} for number, answer in enumerate(answers, 1)]
            self.step(lambda: self._call("complete_multipart_upload", uri, MultipartUpload={"Parts": parts}, **upload))
        except BaseException:
            self.abort(self._call("abort_multipart_upload", uri, **upload))
            raise

    async def size_and_version(self, uri: str) -> tuple[int, str]:
        answer = await self._call("head_object", uri)
        return answer["ContentLength"], answer["ETag"]

    async def receive(self, uri: str, version: str, part: Part) -> None:
        body = (await self._call("get_object", uri, Range=f"bytes={part.start}-{part.last}", IfMatch=version))["Body"]
        try:
            while chunk := await body.read(CHUNK_SIZE):
                part.receive(chunk)
        finally:
            body.close()

    async def _send(self, method: str, uri: str, part: Part, **options: object) -> Any:
        await self.filesystem.set_session()
        client = await self.filesystem.get_s3(split(uri)[0])
        client.meta.events.register("before-send.s3", _start_counting, unique_id=__name__)
        part.is_counting = False
        return await self._call(method, uri, Body=part, **options)

    async def _call(self, method: str, uri: str, **options: object) -> Any:
        bucket, key = split(uri)
        return await self.filesystem._call_s3(method, Bucket=bucket, Key=key, **self.filesystem.req_kw, **options)


def _start_counting(request: Any, **_: object) -> None:
    # Over TLS, botocore has wrapped the body, to add a checksum as it goes.
    if isinstance(part := getattr(request.body, "_raw", request.body), Part):
        part.is_counting = True

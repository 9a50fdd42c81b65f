"""The blob store: a directory, or a bucket on an S3 endpoint."""

import base64
import dataclasses
import hashlib
import re
import signal
import sys
from pathlib import Path

import fsspec

from devcluster.errors import Refused
from devcluster.node.container import Container
from devcluster.node.environment import image_environment
from devcluster.waiting import wait_until


@dataclasses.dataclass(frozen=True)
class S3Endpoint:
    url: str
    access_key_id: str = "dev-cluster"
    secret_access_key: str = dataclasses.field(default="any-key-will-do", repr=False)
    bucket: str = "dev-cluster"

    def environment(self) -> dict[str, str]:
        return {
            "FLYTE_AWS_ENDPOINT": self.url,
            "FLYTE_AWS_ACCESS_KEY_ID": self.access_key_id,
            "FLYTE_AWS_SECRET_ACCESS_KEY": self.secret_access_key,
        }


class S3Server:
    """moto, on a free loopback port."""

    def __init__(self, directory: Path) -> None:
        log = directory / "s3.log"
        log.write_text("")
        argv = [sys.executable, "-m", "moto.server", "--host", "127.0.0.1", "--port", "0"]
        self._server = Container(argv, {**image_environment(), "HOME": str(directory)}, directory, log)

        def address() -> re.Match[str] | None:
            if not self._server.processes():
                self.close()
                raise Refused(f"The S3 server did not start. Is moto[server] installed?\n{log.read_text()}")
            return re.search(r"(http://127\.0\.0\.1:\d+)\s", log.read_text())

        self.endpoint = S3Endpoint(wait_until(address, 120, lambda: f"the S3 server has not started: see {log}")[1])

    def close(self) -> None:
        self._server.signal(signal.SIGKILL)
        self._server.wait()


class BlobStore:
    def __init__(self, location: Path | S3Endpoint) -> None:
        self.is_local = isinstance(location, Path)
        if isinstance(location, Path):
            location.mkdir(exist_ok=True)
            self.base, self._scheme = str(location), ""
            self._files = fsspec.filesystem("file", auto_mkdir=True)
            return
        self.base, self._scheme = f"s3://{location.bucket}", "s3://"
        # By name, since importing Flyte 2's storage registers another class for s3.
        from s3fs import S3FileSystem

        self._files = S3FileSystem(
            endpoint_url=location.url,
            key=location.access_key_id,
            secret=location.secret_access_key,
            # With a region and a mode given, botocore has no reason to ask a metadata service.
            client_kwargs={"region_name": "us-east-1"},
            config_kwargs={"defaults_mode": "legacy"},
            use_listings_cache=False,
            skip_instance_cache=True,
        )
        try:
            if not self._files.exists(location.bucket):
                self._files.call_s3("create_bucket", Bucket=location.bucket)
        except Exception as error:
            raise Refused(f"Cannot use {self.base} at {location.url}: {error}. Check the address and keys.") from None

    def read(self, uri: str) -> bytes:
        return bytes(self._files.cat_file(uri))

    def read_if_there(self, uri: str) -> bytes | None:
        try:
            return self.read(uri)
        except FileNotFoundError:
            return None

    def write(self, uri: str, data: bytes) -> None:
        self._files.pipe_file(uri, data)

    def list(self, prefix: str) -> list[str]:
        return sorted(self._scheme + path for path in self._files.find(prefix))

    def upload_uri(self, project: str, domain: str, folder: str, filename: str) -> str:
        parts = f"{project}/{domain}/{folder}/{filename}"
        if ".." in parts.split("/"):
            raise Refused(f"The upload path {parts!r} leaves the store. Remove '..' from it.")
        return f"{self.base}/uploads/{parts}"


def md5_of(data: bytes) -> bytes:
    return hashlib.md5(data, usedforsecurity=False).digest()


def digest_folder(md5: bytes) -> str:
    return base64.b32encode(md5).decode()

"""Blob stores on loopback. Each yields a prefix, and the variables that lead flytekit to it."""

import base64
import contextlib
import json
import os
import secrets
import shutil
import ssl
import subprocess
import urllib.request
from pathlib import Path
from unittest import mock

from devcluster.node.network import free_port
from devcluster.storage import BlobStore, S3Endpoint, S3Server
from devcluster.waiting import wait_until


@contextlib.contextmanager
def serving(command, directory, is_ready, **variables):
    log = directory / f"{Path(command[0]).name}.log"
    with log.open("w") as output:
        env = {"HOME": str(directory), "PATH": os.defpath, **variables}
        server = subprocess.Popen(command, env=env, cwd=directory, stdout=output, stderr=output)

    def has_started():
        assert server.poll() is None, log.read_text()[-3000:]
        with contextlib.suppress(OSError):
            return is_ready() or None

    try:
        wait_until(has_started, 120, lambda: log.read_text()[-3000:])
        yield
    finally:
        server.kill()
        server.wait()


def answers(request, certificate=None):
    trust = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=certificate))
    with urllib.request.build_opener(urllib.request.ProxyHandler({}), trust).open(request, timeout=5) as response:
        return response.status == 200


@contextlib.contextmanager
def minio_endpoint(tools, directory, certificate=None):
    address = f"127.0.0.1:{free_port()}"
    endpoint = S3Endpoint(f"{'https' if certificate else 'http'}://{address}", secret_access_key=secrets.token_hex(16))
    with serving(
        [tools / "minio", "server", "--address", address, "data"],
        directory,
        lambda: answers(f"{endpoint.url}/minio/health/cluster", certificate),
        MINIO_ROOT_USER=endpoint.access_key_id,
        MINIO_ROOT_PASSWORD=endpoint.secret_access_key,
        MINIO_UPDATE="off",
        MINIO_BROWSER="off",
    ):
        yield endpoint


@contextlib.contextmanager
def folder(directory):
    yield str(directory), {}


@contextlib.contextmanager
def moto(directory):
    with contextlib.closing(S3Server(directory)) as server:
        yield BlobStore(server.endpoint).base, server.endpoint.environment()


@contextlib.contextmanager
def minio(directory):
    with minio_endpoint(Path(os.environ["PLATFORM_TOOLS"]), directory) as endpoint:
        yield BlobStore(endpoint).base, endpoint.environment()


@contextlib.contextmanager
def minio_tls(directory):
    """Over TLS, as to Amazon, botocore sends a body in another way."""
    (keys := directory / ".minio/certs").mkdir(parents=True)
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", "private.key"]
    command += ["-out", "public.crt", "-subj", "/CN=tests", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(command, cwd=keys, check=True, capture_output=True)
    trust = {"AWS_CA_BUNDLE": str(keys / "public.crt")}
    with minio_endpoint(Path(os.environ["PLATFORM_TOOLS"]), directory, keys / "public.crt") as endpoint:
        with mock.patch.dict(os.environ, trust):
            base = BlobStore(endpoint).base
        yield base, {**endpoint.environment(), **trust}


@contextlib.contextmanager
def azurite(directory):
    from azure.storage.blob import BlobServiceClient

    port, key = free_port(), base64.b64encode(secrets.token_bytes(32)).decode()
    connection = f"AccountName=tests;AccountKey={key};BlobEndpoint=http://127.0.0.1:{port}/tests"
    command = [shutil.which("node"), Path(os.environ["STORE_TOOLS"], "node_modules/.bin/azurite-blob")]
    command += ["--blobHost", "127.0.0.1", "--blobPort", str(port), "--disableTelemetry", "--skipApiVersionCheck"]
    with serving(
        [*command, "--silent"],
        directory,
        lambda: "successfully listens" in (directory / "node.log").read_text(),
        AZURITE_ACCOUNTS=f"tests:{key}",
    ):
        BlobServiceClient.from_connection_string(connection).create_container("tests")
        yield "abfs://tests", {"AZURE_STORAGE_CONNECTION_STRING": connection}


@contextlib.contextmanager
def fake_gcs(directory):
    url = f"http://127.0.0.1:{(port := free_port())}"
    command = [Path(os.environ["STORE_TOOLS"], "bin/fake-gcs-server"), "-scheme", "http", "-backend", "memory"]
    command += ["-host", "127.0.0.1", "-port", str(port), "-external-url", url]
    with serving(command, directory, lambda: answers(f"{url}/storage/v1/b")):
        answers(urllib.request.Request(f"{url}/storage/v1/b", json.dumps({"name": "tests"}).encode()))
        yield "gs://tests", gcs_variables(url)


def gcs_variables(url):
    """With a token given, gcsfs asks no metadata server."""
    return {"STORAGE_EMULATOR_HOST": url, "FSSPEC_GS_TOKEN": "anon", "NO_GCE_CHECK": "true"}


def point_at(patch, variables):
    """flytekit and fsspec read their variables once, at import."""
    import fsspec.config
    from flytekit.configuration import DataConfig
    from flytekit.core import data_persistence

    for name, value in variables.items():
        patch.setenv(name, value)
    patch.setitem(fsspec.config.conf, "gs", {"token": "anon"})
    patch.setattr(data_persistence.default_local_file_access_provider, "_data_config", DataConfig.auto())
    patch.setattr("flytekitplugins.multigpu.storage.connections._stores", {})

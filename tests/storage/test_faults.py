"""Stores that fail, played by a scripted server and met by the real libraries."""

import asyncio
import errno
import gc
import http.server
import json
import os
import socket
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
from flytekit.core.data_persistence import default_local_file_access_provider as flytekit_files
from flytekit.exceptions.user import FlyteUserRuntimeException

from devcluster.node.network import free_port
from flytekitplugins.multigpu.health.checks import blob_store
from flytekitplugins.multigpu.health.checks.base import Context
from flytekitplugins.multigpu.storage import blobs, bucket
from flytekitplugins.multigpu.storage.connections import new_filesystem
from flytekitplugins.multigpu.storage.errors import Refused, Unavailable, Unsupported, classify, outage_behind
from storage import emulators

MIB = 2**20
SCHEMES = ["s3", "gs", "abfs"]
DROP = (0, "")


class Handler(http.server.BaseHTTPRequestHandler):
    """`server.answer(request)` gives a status and an error code, or None to have a small S3 answer."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        objects, key, size = self.server.objects, self.path.partition("?")[0], int(self.headers["Content-Length"] or 0)
        self.server.on_headers(self)
        body = b""
        for start in range(0, size, 2**16):
            body = self.rfile.read(min(2**16, size - start))
        if (answer := self.server.answer(self)) == DROP:
            self.close_connection = True
            return
        status, code = answer or (404 if self.command == "GET" and key not in objects else 200, "NoSuchKey")
        data = f"<Error><Code>{code}</Code><Message>No.\nSignature hunter2</Message></Error>".encode()
        if "/storage/v1/" in key:
            data = json.dumps({"error": {"code": status, "message": "No."}}).encode()
        if not answer and "list-type" in self.path:
            status, data = 200, b"<ListBucketResult/>"
        elif not answer and status == 200:
            objects.update({key: body} if self.command == "PUT" else {})
            data = objects[key] if self.command == "GET" else b""
            if self.command == "POST":
                data = b"<Result><UploadId>1</UploadId></Result>"
        self.send_response_only(status)
        for name, value in {"Content-Length": len(data), "ETag": '"1"', "x-ms-error-code": code}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 128

    def server_bind(self):
        # Left to itself, the kernel may grow the buffer until it takes a whole part that nobody reads.
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, MIB // 4)
        super().server_bind()

    def handle_error(self, *_):
        """Clients give up in the middle of requests."""


def variables(url):
    return {
        "FLYTE_AWS_ENDPOINT": url,
        "FLYTE_AWS_ACCESS_KEY_ID": "a",
        "FLYTE_AWS_SECRET_ACCESS_KEY": "hunter2",
        "AZURE_STORAGE_CONNECTION_STRING": f"BlobEndpoint={url}/a;SharedAccessSignature=sv=1&sig=hunter2",
        **emulators.gcs_variables(url),
    }


@pytest.fixture
def server(monkeypatch):
    with Server(("127.0.0.1", 0), Handler) as server:
        server.objects, server.answer, server.on_headers = {}, lambda request: None, lambda request: None
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        emulators.point_at(monkeypatch, variables(server.url))
        monkeypatch.setattr(blobs, "_PAUSES", (0.01,))
        monkeypatch.setattr(bucket, "_PART_PAUSES", (0.01,))
        yield server
        server.shutdown()


@pytest.fixture
def file(tmp_path):
    (file := tmp_path / "file").write_bytes(b"data")
    return file


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(
    ("answer", "expected"),
    [((503, "ServerBusy"), Unavailable), (DROP, Unavailable), ((403, "AccessDenied"), Refused)],
    ids=["busy", "dropped", "denied"],
)
def test_every_operation_tells_an_outage_from_a_refusal(server, file, scheme, answer, expected):
    server.answer, uri = lambda request: answer, f"{scheme}://bucket/a"
    operations = [blobs.read, blobs.names, blobs.sizes, blobs.remove_all, lambda uri: blobs.create(uri, b"")]
    operations += [lambda uri: blobs.upload(file, uri), lambda uri: blobs.download(uri, file)]
    for operation in operations:
        with pytest.raises(expected) as caught:
            operation(uri)
        assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_closed_port_is_an_outage(server, monkeypatch, scheme):
    emulators.point_at(monkeypatch, variables(f"http://127.0.0.1:{free_port()}"))
    with pytest.raises(Unavailable) as caught:
        blobs.read(f"{scheme}://bucket/a")
    assert "hunter2" not in str(caught.value)


def test_create_falls_back_only_where_conditions_are_unsupported(server):
    def on_condition(answer):
        server.answer = lambda request: answer if "If-None-Match" in request.headers else None

    for answer in (409, "ConditionalRequestConflict"), (500, "InternalError"), DROP:
        on_condition(answer)
        with pytest.raises(Unavailable):
            blobs.create("s3://bucket/verdict", b"mine")
        assert not server.objects
    on_condition((501, "NotImplemented"))
    assert blobs.create("s3://bucket/verdict", b"mine") == blobs.create("s3://bucket/verdict", b"later") == b"mine"
    assert not blobs.writes_conditionally("s3://bucket")
    on_condition(None)  # Accepted, and ignored.
    assert not blobs.writes_conditionally("s3://bucket")
    server.answer = lambda request: (501, "NotImplemented") if "If-Match" in request.headers else None
    with pytest.raises(Unsupported):
        blobs.replace("s3://bucket/verdict", b"new", '"1"')


def test_credentials_that_come_late_are_used(server, monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("AWS_", "FLYTE_AWS_"))]:
        monkeypatch.delenv(name)
    late = {"AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "keys"), "AWS_EC2_METADATA_DISABLED": "true"}
    emulators.point_at(monkeypatch, {"FLYTE_AWS_ENDPOINT": server.url, **late})
    with pytest.raises(Refused, match="NoCredentialsError"):
        blobs.write("s3://bucket/a", b"data")
    (tmp_path / "keys").write_text("[default]\naws_access_key_id=a\naws_secret_access_key=b\n")
    blobs.write("s3://bucket/a", b"data")
    assert server.objects == {"/bucket/a": b"data"}


def test_a_failed_part_is_sent_again_and_a_stalled_one_ends_the_upload(server, file, monkeypatch):
    os.truncate(file, 40 * MIB)
    failures, sent = dict.fromkeys(["uploads", "partNumber=2&uploadId=1", "uploadId=1"], (503, "SlowDown")), []
    server.answer = lambda request: failures.pop(request.path.partition("?")[2], None)
    blobs.upload(file, "s3://bucket/a", sent.append)
    assert (failures, sum(sent)) == ({}, 40 * MIB)

    released, methods, sent = threading.Event(), [], []
    server.on_headers = lambda request: released.wait() if request.command == "PUT" else methods.append(request.command)
    monkeypatch.setattr(bucket, "SILENCE_TIMEOUT", 2)
    monkeypatch.setattr(bucket, "_ABORT_TIMEOUT", 60)  # A loaded machine may take long over the DELETE.
    try:
        with pytest.raises(Unavailable, match="no byte has moved"):
            blobs.upload(file, "s3://bucket/a", sent.append)
    finally:
        released.set()
    assert methods == ["POST", "DELETE"]
    assert sum(sent) < 32 * MIB  # What was read only for its checksum has not moved.


def test_uploads_hold_no_part_in_memory(server, file):
    os.truncate(file, 40 * MIB)
    blobs.write("s3://bucket/warm", b"")
    tracemalloc.start()
    try:
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(lambda number: blobs.upload(file, f"s3://bucket/{number}"), range(3)))
        assert tracemalloc.get_traced_memory()[1] < 24 * MIB
    finally:
        tracemalloc.stop()


def test_parts_grow_for_a_huge_file(file):
    transfer = blobs.Transfer(file, None)
    transfer.size = 5 * 2**40
    parts = transfer.parts(bucket.Bucket.part_size)
    assert len(parts) <= 10_000
    assert sum(part.size for part in parts) == transfer.size


def test_many_objects_are_read_at_once(server):
    together = threading.Barrier(16)
    server.on_headers = lambda request: request.command == "GET" and together.wait(60)
    assert blobs.read_many(f"s3://bucket/{number}" for number in range(16)) == [None] * 16


@pytest.mark.parametrize(
    ("right", "is_refused", "status"),
    [
        ("be written", lambda request: request.command == "PUT", "fail"),
        ("s3:GetObject", lambda request: request.command == "GET" and request.path.endswith("/probe"), "fail"),
        ("an object is missing", lambda request: request.path.endswith("absent"), "warn"),
        ("list objects", lambda request: "list-type" in request.path, "warn"),
        ("replace an object", lambda request: request.command == "PUT" and request.server.objects, "warn"),
        ("s3:DeleteObject", lambda request: request.command == "DELETE", "warn"),
    ],
)
def test_the_check_names_a_missing_right(server, right, is_refused, status):
    server.answer = lambda request: (403, "AccessDenied") if is_refused(request) else None
    try:
        probed = blobs.probe("s3://bucket/out")
    except Refused as refusal:
        probed = refusal
    finding = blob_store.judge_probe(Context(), "s3://bucket/out", probed, holds_outputs=True)
    assert finding.status == status
    assert right in finding.reason + finding.remedy
    assert blob_store.judge_probe(Context(tolerant=True), "", probed, holds_outputs=True).status == "warn"
    assert blob_store.judge_probe(Context(), "", probed).status == ("fail" if right == "be written" else "warn")


def test_the_check_only_warns_of_an_outage(server):
    server.answer = lambda request: (503, "PermissionError")
    assert blob_store.check(Context(blob_prefix="s3://bucket/raw")).status == "warn"


def test_a_folder_that_cannot_be_listed_is_not_empty(tmp_path, monkeypatch):
    def scandir(path, real=os.scandir):
        if str(path).endswith("inner"):
            raise OSError(errno.ESTALE, "Stale file handle")
        return real(path)

    blobs.write(f"{tmp_path}/inner/a", b"")
    monkeypatch.setattr(blobs, "_PAUSES", ())
    monkeypatch.setattr(os, "scandir", scandir)
    for operation, prefix in (blobs.sizes, tmp_path), (blobs.remove_all, tmp_path), (blobs.names, tmp_path / "inner"):
        with pytest.raises(Unavailable, match="Stale"):
            operation(str(prefix))


def test_a_store_without_a_module_of_its_own(file, tmp_path):
    prefix = f"memory://{tmp_path.name}"
    assert blobs.create(f"{prefix}/a/b", b"first") == blobs.create(f"{prefix}/a/b", b"second") == b"first"
    blobs.upload(file, f"{prefix}/c")
    blobs.download(f"{prefix}/c", tmp_path / "back")
    assert (tmp_path / "back").read_bytes() == b"data"
    assert (blobs.names(prefix), blobs.sizes(prefix)) == (["a", "c"], {"a/b": 5, "c": 4})
    assert not blobs.writes_conditionally(prefix)


@pytest.fixture
def no_pauses(monkeypatch):
    """The libraries retry for up to minutes."""
    sleep = asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds, *rest: sleep(0, *rest))
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")


def raised_by(function, *arguments):
    with pytest.raises(Exception) as caught:
        function(*arguments)
    return caught.value


@pytest.mark.parametrize("scheme", SCHEMES)
def test_an_outage_is_seen_behind_a_librarys_error(server, no_pauses, scheme):
    def write():
        filesystem = new_filesystem(f"{scheme}://bucket/a")
        if scheme == "gs":  # Its `pipe_file` would ask another service for the bucket's kind.
            return filesystem.call("POST", "b/bucket/o")
        filesystem.pipe_file(f"{scheme}://bucket/a", b"data")

    outages = [(503, "SlowDown"), (502, "BadGateway"), (429, "TooManyRequests"), DROP]
    for answer in [*outages, (403, "AccessDenied"), (401, "Unauthorized"), (404, "NoSuchKey"), (400, "BadRequest")]:
        server.answer = lambda request, answer=answer: answer
        error = raised_by(write)
        assert isinstance(classify(error), Unavailable) == (answer in outages), (answer, error)
        for wrapped in error, FlyteUserRuntimeException(error), RuntimeError("the user's", error):
            assert bool(outage_behind(wrapped)) == (answer in outages), (answer, error)


def test_an_outage_is_seen_behind_flytekits_error(server, no_pauses, file, tmp_path):
    for answer, is_outage in ((503, "ServiceUnavailable"), True), (DROP, True), ((403, "AccessDenied"), False):
        server.answer = lambda request, answer=answer: answer
        for error in (
            raised_by(flytekit_files.put_data, str(file), "s3://bucket/a"),
            raised_by(flytekit_files.get_data, "s3://bucket/a", str(tmp_path / "back")),
        ):
            assert bool(outage_behind(error)) == is_outage, (answer, error)
    del error
    type(new_filesystem("s3://bucket")).clear_instance_cache()
    gc.collect()  # flytekit never closes its connections, and cannot log that at exit.


def test_other_faults_are_no_outage(server, tmp_path):
    filesystem = new_filesystem("s3://bucket/a")
    filesystem.pipe_file("s3://bucket/a", b"data")
    full = raised_by(filesystem.get_file, "s3://bucket/a", "/dev/full")
    assert full.errno == errno.ENOSPC
    server.answer = lambda request: (503, "SlowDown")
    for error in (
        full,
        raised_by(filesystem.put_file, str(tmp_path / "absent"), "s3://bucket/a"),
        raised_by(filesystem.pipe_file, "s3://no such bucket/a", b""),
        raised_by(emulators.answers, f"http://127.0.0.1:{free_port()}"),
    ):
        assert outage_behind(error) is None, error

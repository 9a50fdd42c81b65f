import contextlib
import http.server
import logging
import os
import random
import threading

import pytest

from bundle.bundle_kit import cache_files, cli, entry, fast_execute, flyte_key, targz
from flytekitplugins.multigpu.bundle import BundleError, install

ARCHIVE = targz(entry("train.py", b"version = 1\n"))


@pytest.fixture
def s3(monkeypatch):
    import boto3
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = "http://{}:{}".format(*server.get_host_and_port())
    monkeypatch.setenv("FLYTE_AWS_ENDPOINT", endpoint)
    monkeypatch.setenv("FLYTE_AWS_ACCESS_KEY_ID", "minio")
    monkeypatch.setenv("FLYTE_AWS_SECRET_ACCESS_KEY", "miniostorage")
    client = boto3.client("s3", "us-east-1", endpoint_url=endpoint, aws_access_key_id="a", aws_secret_access_key="b")
    client.create_bucket(Bucket="bundles")
    yield client
    server.stop()


@pytest.mark.slow
def test_s3_configured_as_flyte_configures_minio(tmp_path, s3):
    weights = random.Random(0).randbytes(17 * 2**20)  # More than one request's worth.
    archive = targz(entry("weights", weights))
    s3.put_object(Bucket="bundles", Key=flyte_key(archive), Body=archive)
    uri = f"s3://bundles/{flyte_key(archive)}"
    assert "downloaded, extracted" in fast_execute(uri, tmp_path / "first", "true").stderr
    s3.delete_object(Bucket="bundles", Key=flyte_key(archive))
    assert "no download, from the cache" in fast_execute(uri, tmp_path / "second", "true").stderr
    assert (tmp_path / "second/weights").read_bytes() == weights

    cli("cache", "prune", "--all")
    gone = fast_execute(uri, tmp_path / "third", "true")
    assert gone.returncode == 1
    assert all(text in gone.stderr for text in (uri, "FileNotFoundError", "attempts: 1"))


@contextlib.contextmanager
def web_store(answer):
    """Serves whatever `answer()` returns: a status, a body and the length to claim."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            status, body, length = answer()
            self.send_response(status)
            self.send_header("Content-Length", str(length))
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/{flyte_key(ARCHIVE)}?X-Amz-Signature=hunter2"
        server.shutdown()


@pytest.mark.parametrize("fault", [(503, b"", 0), (200, ARCHIVE[:20], len(ARCHIVE))], ids=["unavailable", "cut off"])
def test_a_passing_error_is_retried_and_no_signature_is_kept(tmp_path, caplog, fault):
    caplog.set_level(logging.DEBUG, "flytekitplugins.multigpu.bundle")
    with web_store(lambda: (200, ARCHIVE, len(ARCHIVE)) if "Trying again" in caplog.text else fault) as uri:
        assert install(uri, str(tmp_path / "dest")).downloaded
    assert caplog.text.count("Trying again") == 1
    assert os.listdir(tmp_path / "dest") == ["train.py"]
    assert "hunter2" not in caplog.text
    assert not any(b"hunter2" in path.read_bytes() for path in cache_files())


@pytest.mark.parametrize(("status", "attempts"), [(503, 2), (403, 1), (404, 1)])
def test_a_lasting_error_is_reported_without_the_signature(tmp_path, monkeypatch, status, attempts):
    monkeypatch.setenv("FLYTE_MULTIGPU_BUNDLE_ATTEMPTS", "2")
    with web_store(lambda: (status, b"", 0)) as uri, pytest.raises(BundleError) as caught:
        install(uri, str(tmp_path / "dest"))
    assert caught.value.recoverable
    assert not caught.value.outage
    assert f"attempts: {attempts}" in str(caught.value)
    assert str(status) in str(caught.value).rpartition("cannot be fetched")[2].partition("http://")[0]
    assert "hunter2" not in str(caught.value)


def test_without_a_limit_on_attempts_an_outage_is_left_to_the_agent(tmp_path, monkeypatch):
    monkeypatch.setattr("flytekitplugins.multigpu.bundle.fetch._FIRST_PAUSE", 0.001)
    for status, is_outage in (503, True), (403, False):
        with web_store(lambda status=status: (status, b"", 0)) as uri, pytest.raises(BundleError) as caught:
            install(uri, str(tmp_path / "dest"))
        assert caught.value.outage == is_outage


def test_a_store_that_fsspec_does_not_know(tmp_path):
    with pytest.raises(BundleError, match=r"nostore://bucket/fast0\.tar\.gz.*attempts: 1") as caught:
        install("nostore://user:hunter2@bucket/fast0.tar.gz", str(tmp_path))
    assert "hunter2" not in str(caught.value)

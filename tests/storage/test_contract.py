"""What `blobs` guarantees, on every store."""

import errno
import json
import multiprocessing
import os
import random
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

from flytekitplugins.multigpu.storage import blobs, bucket, gcs
from flytekitplugins.multigpu.storage.connections import new_filesystem
from flytekitplugins.multigpu.storage.errors import Changed, Missing, Refused

MIB = 2**20
PART_SIZES = [(bucket.Bucket, "part_size"), (bucket.Bucket, "download_part_size"), (gcs.Gcs, "part_size")]
ODD_NAMES = [
    "a*b",
    "[ab]",
    "a",
    "what?",
    "x?versionId=1",
    "x#12",
    "100%",
    "a%20b",
    "a b",
    "a+b",
    "é✓",
    "{}",
    ".draft-x",
]


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    for owner, name in PART_SIZES:
        monkeypatch.setattr(owner, name, 5 * MIB)  # The least that S3 takes.


@pytest.fixture
def large(tmp_path):
    (file := tmp_path / "large").write_bytes(random.Random(0).randbytes(11 * MIB + 1))
    return file


def at_once(function, count=8):
    barrier = threading.Barrier(count)
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(lambda number: (barrier.wait(), function(number))[1], range(count)))


def test_objects_are_written_read_and_removed(prefix):
    uri = f"{prefix}/a/b"
    assert blobs.read(uri) is None
    assert blobs.read_with_version(uri) is None
    for data in b"first", b"", b"\r\n--\0\r\n":
        blobs.write(uri, data)
        assert blobs.read(uri) == data
    assert blobs.read_many([f"{prefix}/a", uri, f"{uri}/c"] * 12) == [None, data, None] * 12
    blobs.remove(uri)
    blobs.remove(uri)
    assert blobs.read(uri) is None


def test_listings_are_exact_and_never_stale(prefix):
    assert (blobs.names(f"{prefix}/a"), blobs.sizes(f"{prefix}/a")) == ([], {})
    for name in "a/1", "a/b/22", "a/b/c/333", "ab/4":
        blobs.write(f"{prefix}/{name}", name.rpartition("/")[2].encode())
    assert blobs.names(f"{prefix}/a") == blobs.names(f"{prefix}/a/") == ["1", "b"]
    assert blobs.sizes(f"{prefix}/a") == {"1": 1, "b/22": 2, "b/c/333": 3}
    assert (blobs.names(f"{prefix}/a/1"), blobs.sizes(f"{prefix}/a/1")) == ([], {})
    blobs.remove_all(f"{prefix}/a")
    blobs.remove_all(f"{prefix}/a")
    assert (blobs.names(prefix), blobs.sizes(prefix)) == (["ab"], {"ab/4": 1})


def test_odd_names_are_plain_text(prefix, tmp_path):
    folder = f"{prefix}/[x]* ?#%41"
    for name in ODD_NAMES:
        (tmp_path / name).write_text(name)
        blobs.upload(tmp_path / name, f"{folder}/{name}")
        assert blobs.create(f"{prefix}/{name}", name.encode()) == blobs.read(f"{prefix}/{name}") == name.encode()
    assert blobs.names(folder) == sorted(ODD_NAMES)
    assert blobs.sizes(folder) == {name: len(name.encode()) for name in ODD_NAMES}
    for name in ODD_NAMES:
        blobs.download(f"{folder}/{name}", tmp_path / "back")
        assert (tmp_path / "back").read_text() == name
    blobs.remove_all(folder)
    blobs.remove(f"{prefix}/[ab]")
    assert blobs.names(prefix) == sorted({*ODD_NAMES} - {"[ab]"})


def test_of_many_who_create_one_wins(prefix, kind, monkeypatch):
    assert blobs.writes_conditionally(prefix)
    if kind != "moto":  # It makes no promise about concurrent requests.
        assert len({*at_once(lambda number: blobs.create(f"{prefix}/race", b"%d" % number))}) == 1
    blobs.write(uri := f"{prefix}/verdict", b"first")
    reads = iter([lambda _: None, blobs.read])  # The other's write lands just after this one has looked.
    monkeypatch.setattr(blobs, "read", lambda uri: next(reads)(uri))
    assert blobs.create(uri, b"second") == b"first"


def test_replace_needs_the_current_version(prefix, monkeypatch):
    blobs.write(uri := f"{prefix}/lease", b"first")
    stale = blobs.read_with_version(uri)
    version = blobs.replace(uri, b"second", stale[1])
    assert blobs.read_with_version(uri) == (b"second", version)
    with pytest.raises(Changed):
        blobs.replace(uri, b"third", stale[1])
    with monkeypatch.context() as patch:
        patch.setattr(blobs, "read_with_version", lambda _: stale)  # So that the store itself has to notice.
        with pytest.raises(Changed):
            blobs.replace(uri, b"third", stale[1])
    assert blobs.read(uri) == b"second"
    blobs.remove(uri)
    with pytest.raises(Changed):
        blobs.replace(uri, b"third", version)
    assert blobs.names(prefix) == []


def test_of_many_who_replace_one_wins(prefix, kind):
    if kind == "moto":
        pytest.skip("moto makes no promise about concurrent requests")
    blobs.write(uri := f"{prefix}/lease", b"first")
    version = blobs.read_with_version(uri)[1]

    def take(number):
        try:
            return [blobs.replace(uri, b"%d" % number, version) and b"%d" % number]
        except Changed:
            return []

    assert [data for won in at_once(take) for data in won] == [blobs.read(uri)]


@pytest.mark.parametrize("size", [0, 1, MIB, 5 * MIB, 11 * MIB + 1])
def test_files_arrive_whole_and_every_byte_is_reported_once(prefix, large, tmp_path, size):
    os.truncate(large, size)
    (back := tmp_path / "back").write_bytes(b"older and longer")
    sent, received = [], []
    blobs.upload(large, f"{prefix}/file", sent.append)
    blobs.download(f"{prefix}/file", back, received.append)
    assert back.read_bytes() == large.read_bytes()
    assert sum(sent) == sum(received) == size


def test_what_the_progress_callback_raises_ends_a_transfer(prefix, large, tmp_path):
    def stop(_):
        raise overtaken

    overtaken = ConnectionError("not the store's")
    with pytest.raises(ConnectionError) as caught:
        blobs.upload(large, f"{prefix}/file", stop)
    assert caught.value is overtaken
    assert blobs.sizes(prefix) == {}
    if prefix.startswith("s3://"):
        name, key = bucket.split(f"{prefix}/file")
        assert not new_filesystem(prefix).call_s3("list_multipart_uploads", Bucket=name, Prefix=key).get("Uploads")
    blobs.upload(large, f"{prefix}/file")
    with pytest.raises(ConnectionError) as caught:
        blobs.download(f"{prefix}/file", tmp_path / "back", stop)
    assert caught.value is overtaken
    assert not (tmp_path / "back").exists()


def test_a_fault_of_the_local_file_is_no_fault_of_the_store(prefix, large, tmp_path, monkeypatch):
    with pytest.raises(Missing):
        blobs.download(f"{prefix}/file", tmp_path / "back")
    assert not (tmp_path / "back").exists()
    with pytest.raises(FileNotFoundError):
        blobs.upload(tmp_path / "absent", f"{prefix}/file")
    blobs.upload(large, f"{prefix}/file")
    with pytest.raises(FileNotFoundError):
        blobs.download(f"{prefix}/file", tmp_path / "absent/back")
    (tmp_path / "full").symlink_to("/dev/full")
    with pytest.raises(OSError) as caught:
        blobs.download(f"{prefix}/file", tmp_path / "full")
    assert caught.value.errno == errno.ENOSPC

    pread = os.pread
    monkeypatch.setattr(os, "pread", lambda fd, size, offset: pread(fd, size, offset) if offset < 6 * MIB else b"")
    with pytest.raises(OSError, match="became shorter"):
        blobs.upload(large, f"{prefix}/cut")
    assert blobs.names(prefix) == ["file"]


@pytest.mark.slow
def test_no_whole_part_is_held_in_memory(prefix, large, tmp_path, monkeypatch):
    for owner, name in PART_SIZES:
        monkeypatch.setattr(owner, name, 64 * MIB)
    blobs.upload(large, f"{prefix}/file")  # Loads the libraries.
    os.truncate(large, 96 * MIB)
    tracemalloc.start()
    try:
        blobs.upload(large, f"{prefix}/file")
        blobs.download(f"{prefix}/file", tmp_path / "back")
        assert tracemalloc.get_traced_memory()[1] < 64 * MIB
    finally:
        tracemalloc.stop()


def test_the_content_type_is_stored(prefix, kind):
    if kind == "folder":
        pytest.skip("a file has no content type")
    blobs.write(uri := f"{prefix}/deck", b"<p>", "text/html")
    filesystem = new_filesystem(uri)
    if kind == "fake_gcs":  # Its `info` would ask another service for the bucket's kind.
        about = filesystem.call("GET", "b/{}/o/{}", *bucket.split(uri), json_out=True)
    else:
        about = filesystem.info(uri)
    stored = about.get("ContentType") or about.get("contentType") or about["content_settings"]["content_type"]
    assert stored == "text/html"


def test_a_missing_bucket_is_no_empty_listing(prefix, kind):
    if kind == "folder":
        pytest.skip("a folder is made at its first write")
    absent = f"{prefix.partition('://')[0]}://absent/a"
    for request in blobs.names, blobs.sizes, blobs.probe:
        with pytest.raises(Refused):
            request(absent)


def test_a_probe_finds_every_right_and_leaves_nothing(prefix):
    assert json.loads(blobs.probe(prefix)) == {}
    assert blobs.names(prefix) == []


def test_a_forked_child_makes_its_own_connection(prefix):
    blobs.write(f"{prefix}/parent", b"")
    child = multiprocessing.get_context("fork").Process(target=blobs.write, args=(f"{prefix}/child", b""), daemon=True)
    child.start()
    child.join(60)
    assert (child.exitcode, blobs.names(prefix)) == (0, ["child", "parent"])

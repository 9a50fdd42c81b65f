import hashlib
import os
import random
import tempfile
from pathlib import Path

import pytest

from bundle.bundle_kit import NOBODY, cache_files, cli, entry, install_unprivileged, needs_root, targz, upload
from flytekitplugins.multigpu.bundle import BundleError, install

ARCHIVE = targz(entry("train.py", b"version = 1\n"))


def sized(seed, size):
    return targz(entry("data", random.Random(seed).randbytes(size)))


def test_the_md5_in_the_address_skips_the_download(tmp_path):
    uri = upload(tmp_path, ARCHIVE)
    first = install(uri, str(tmp_path / "first"))
    os.unlink(uri)
    second = install(f"file://{uri}", str(tmp_path / "second"))
    assert (first.downloaded, first.extracted, second.downloaded, second.extracted) == (True, True, False, False)
    assert first.digest == second.digest == hashlib.sha256(ARCHIVE).hexdigest()
    assert (tmp_path / "second/train.py").read_text() == "version = 1\n"


def test_the_file_name_is_not_the_key(tmp_path):
    path, destination = tmp_path / "fast0.tar.gz", str(tmp_path / "dest")
    path.write_bytes(ARCHIVE)
    first, again = install(str(path), destination), install(str(path), destination)
    path.write_bytes(targz(entry("train.py", b"version = 2\n")))
    changed = install(str(path), destination)
    assert (again.downloaded, again.extracted, changed.extracted) == (True, False, True)
    assert first.digest == again.digest != changed.digest
    assert Path(destination, "train.py").read_text() == "version = 2\n"


def test_an_object_that_changed_under_its_address_is_refused(tmp_path):
    uri = upload(tmp_path, ARCHIVE)
    Path(uri).write_bytes(targz(entry("train.py", b"version = 2\n")))
    with pytest.raises(BundleError, match=f"has changed.*address says {hashlib.md5(ARCHIVE).hexdigest()}"):
        install(uri, str(tmp_path / "dest"))
    assert (os.listdir(tmp_path / "dest"), cache_files()) == ([], [])


DAMAGE = {
    "content": lambda path: path.write_bytes(path.read_bytes().replace(b"version = 1", b"version = 7")),
    "manifest": lambda path: path.write_bytes(path.read_bytes().replace(b"train.py", b"brain.py")),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "emptied": lambda path: path.write_bytes(b""),
    "deleted": lambda path: path.unlink(),
    "writable by others": lambda path: path.chmod(0o660),
    "another owner": lambda path: os.chown(path, NOBODY, NOBODY),
}


@pytest.mark.parametrize("case", [pytest.param(case, marks=[needs_root] * ("owner" in case)) for case in DAMAGE])
def test_a_damaged_entry_is_rebuilt(tmp_path, case):
    uri = upload(tmp_path, ARCHIVE)
    install(uri, str(tmp_path / "first"))
    DAMAGE[case](*cache_files("*.bundle"))
    assert install(uri, str(tmp_path / "second")).extracted
    assert (tmp_path / "second/train.py").read_text() == "version = 1\n"
    assert not install(uri, str(tmp_path / "third")).downloaded


@pytest.mark.parametrize("pattern", ["*.bundle", "*.alias"])
def test_files_under_the_wrong_name_are_not_believed(tmp_path, pattern):
    uri = upload(tmp_path, ARCHIVE)
    install(uri, str(tmp_path / "first"))
    [ours] = cache_files(pattern)
    install(upload(tmp_path, targz(entry("train.py", b"other"))), str(tmp_path / "other"))
    [other] = set(cache_files(pattern)) - {ours}
    other.replace(ours)
    install(uri, str(tmp_path / "second"))
    assert (tmp_path / "second/train.py").read_text() == "version = 1\n"


def test_editing_the_destination_leaves_the_cache_alone(tmp_path):
    uri = upload(tmp_path, ARCHIVE)
    install(uri, str(tmp_path / "dest"))
    (tmp_path / "dest/train.py").write_text("version = 9\n")
    assert not install(uri, str(tmp_path / "dest")).extracted
    assert (tmp_path / "dest/train.py").read_text() == "version = 1\n"


def test_the_cap_evicts_the_least_recently_used(tmp_path, monkeypatch):
    monkeypatch.setenv("FLYTE_MULTIGPU_CACHE_MAX_SIZE", "250k")
    uris, destination = [upload(tmp_path, sized(seed, 100_000)) for seed in range(3)], str(tmp_path / "dest")
    for age, uri in enumerate(uris[:2]):
        os.utime(*cache_files(f"{install(uri, destination).digest}.bundle"), (age, age))
    kept = {install(uri, destination).digest for uri in (uris[0], uris[2])}
    assert {path.stem for path in cache_files("*.bundle")} == kept
    assert len(cache_files("*.alias")) == 2


@needs_root
def test_users_of_one_volume_do_not_share_entries(public):
    uri = upload(public, ARCHIVE)
    install(uri, str(public / "root"))
    assert [install_unprivileged(uri, public / name)["extracted"] for name in ("pod0", "pod1")] == [True, False]


@pytest.mark.parametrize("obstacle", ["a file", pytest.param("another user", marks=needs_root)])
def test_an_unusable_cache_directory_gives_way_to_the_pods_own(tmp_path, monkeypatch, caplog, obstacle):
    uri = upload(tmp_path, ARCHIVE)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    if obstacle == "a file":
        (tmp_path / "cache").touch()
    else:
        install(uri, str(tmp_path / "first"))
        os.chown(cache_files()[0].parent, NOBODY, NOBODY)
    assert install(uri, str(tmp_path / "dest")).extracted
    assert len(list(tmp_path.glob(f"tmp/flyte-multigpu-bundles-v1-uid{os.geteuid()}/*.bundle"))) == 1
    assert "a cache of its own" in caplog.text


def test_a_full_cache_disk_evicts_and_then_fails_clearly(tmp_path, small_disk, monkeypatch):
    monkeypatch.setenv("FLYTE_MULTIGPU_CACHE_DIR", str(small_disk))
    for seed in range(3):
        assert install(upload(tmp_path, sized(seed, 400_000)), str(tmp_path / "dest")).extracted
    with pytest.raises(BundleError, match=r"disk is full.*FLYTE_MULTIGPU_CACHE_DIR") as caught:
        install(upload(tmp_path, targz(entry("big", bytes(2**21)))), str(tmp_path / "dest"))
    assert caught.value.recoverable
    assert cache_files() == []


@pytest.mark.parametrize(
    ("name", "value"), [("CACHE_MAX_SIZE", "lots"), ("BUNDLE_MAX_SIZE", "-1"), ("BUNDLE_ATTEMPTS", "0")]
)
def test_a_malformed_variable_is_named(tmp_path, monkeypatch, name, value):
    monkeypatch.setenv(f"FLYTE_MULTIGPU_{name}", value)
    with pytest.raises(BundleError, match=f"FLYTE_MULTIGPU_{name}: '{value}'"):
        install(upload(tmp_path, ARCHIVE), str(tmp_path / "dest"))


def test_list_verify_and_prune(tmp_path):
    uris = [upload(tmp_path, sized(seed, 1000)) for seed in range(2)]
    sound, broken = (install(uri, str(tmp_path / "dest")).digest for uri in uris)
    assert cli("cache", "verify").stdout == "2 sound, 0 damaged.\n"
    cache_files(f"{broken}.bundle")[0].write_bytes(b"junk")

    listing = cli("cache", "list").stdout
    assert all(text in listing for text in (sound[:12], uris[0], "damaged", "2 cached"))
    verdict = cli("cache", "verify")
    assert (verdict.returncode, verdict.stdout.split()[0]) == (1, broken[:12])
    assert cli("cache", "verify", "--remove").returncode == 0
    assert cli("cache", "prune", "--max-size", "1Mi").stdout == "0 removed (0 B), 1 kept.\n"
    assert "not a size" in cli("cache", "prune", "--max-size", "much").stderr
    assert cli("cache", "prune", "--all").stdout.startswith("1 removed")
    assert cache_files() == []

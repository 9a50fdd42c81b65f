import gzip
import random
import tarfile

import pytest

from bundle.bundle_kit import (
    cache_files,
    directory,
    entry,
    hard_link,
    result_of,
    start_installer,
    symlink,
    tar_bytes,
    targz,
    upload,
)
from flytekitplugins.multigpu.bundle import BundleError, install

TWO_FILES = tar_bytes(entry("a", random.Random(0).randbytes(2048)), entry("b", b"b"))
SECOND_HEADER = 512 + 2048


def header_only(kind, size):
    header = tarfile.TarInfo("huge")
    header.type, header.size = kind, size
    return gzip.compress(header.tobuf(tarfile.GNU_FORMAT))


BAD = {
    "empty": (b"", "not a gzip file"),
    "html": (b"<html>Forbidden</html>", "not a gzip file"),
    "plain tar": (TWO_FILES, "not a gzip file"),
    "gzip of text": (gzip.compress(b"text " * 500), "damaged"),
    "cut gzip": (gzip.compress(TWO_FILES)[:1000], "truncated"),
    "cut gzip trailer": (gzip.compress(TWO_FILES)[:-4], "truncated"),
    "wrong gzip checksum": (gzip.compress(TWO_FILES)[:-8] + bytes(8), "damaged"),
    "tar cut in a file": (gzip.compress(TWO_FILES[:1000]), "truncated"),
    "tar cut between files": (gzip.compress(TWO_FILES[:SECOND_HEADER]), "truncated"),
    "damaged header": (gzip.compress(TWO_FILES[:SECOND_HEADER] + b"!" + TWO_FILES[SECOND_HEADER + 1 :]), "damaged"),
    "parent path": (targz(entry("ok"), entry("a/../../out")), "outside the destination"),
    "absolute path": (targz(entry("/nowhere/out")), "outside the destination"),
    "through a link": (targz(symlink("up", ".."), entry("up/out")), "through the symlink 'up'"),
    "through a file": (targz(entry("a"), entry("a/b")), "through the file 'a'"),
    "link over a directory": (targz(entry("a/b"), symlink("a", "..")), "both a directory and"),
    "link as the root": (targz(symlink(".", "..")), "the destination itself"),
    "link to nothing": (targz(symlink("a", "")), "impossible target"),
    "outward hard link": (targz(hard_link("a", "../out")), "outside the destination"),
    "hard link to a stranger": (targz(hard_link("a", "not-bundled")), "no file in the bundle"),
    "device": (targz(entry("a", kind=tarfile.CHRTYPE)), "special file"),
    "pipe": (targz(entry("a", kind=tarfile.FIFOTYPE)), "special file"),
    "long name": (targz(entry("x" * 256)), "255 bytes"),
    "deep path": (targz(entry("x/" * 2000 + "x")), "3840"),
    "huge file": (header_only(tarfile.REGTYPE, 2**40), "more than 4 GiB"),
    "negative size": (header_only(tarfile.REGTYPE, -1024), "damaged|negative"),
    "huge pax header": (header_only(tarfile.XHDTYPE, 2**32), "headers is larger"),
    "huge GNU name": (header_only(tarfile.GNUTYPE_LONGNAME, 2**32), "headers is larger"),
}


def assert_refused(tmp_path, data, cause, name="fast0.tar.gz"):
    uri = upload(tmp_path / "store", data, name)
    with pytest.raises(BundleError, match=cause) as caught:
        install(uri, str(tmp_path / "dest"))
    assert not caught.value.recoverable
    assert uri in str(caught.value)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cache", "dest", "store"]
    assert (list((tmp_path / "dest").iterdir()), cache_files()) == ([], [])


@pytest.mark.parametrize("case", BAD)
def test_a_bad_archive_is_refused_and_leaves_nothing(tmp_path, case):
    assert_refused(tmp_path, *BAD[case])


def test_a_truncated_pickle_is_refused(tmp_path):
    assert_refused(tmp_path, gzip.compress(b"pickle")[:-3], "truncated", "pkl.gz")


@pytest.mark.parametrize(
    "entries",
    [
        [entry(f"f{index}") for index in range(11)],
        [entry("same")] * 11,
        [directory(".")] * 11,
        [entry("d/" * 10 + "f")],
    ],
    ids=["files", "repeats", "roots", "implied directories"],
)
def test_the_entry_limit(tmp_path, monkeypatch, entries):
    monkeypatch.setenv("FLYTE_MULTIGPU_BUNDLE_MAX_ENTRIES", "10")
    assert_refused(tmp_path, targz(*entries), "more than 10 entries.*FLYTE_MULTIGPU_BUNDLE_MAX_ENTRIES")


@pytest.mark.parametrize(
    "data",
    [targz(entry("a", bytes(60_000)), entry("b", bytes(60_000))), gzip.compress(bytes(200_000)), bytes(200_000)],
    ids=["files", "padding", "download"],
)
def test_the_size_limit(tmp_path, monkeypatch, data):
    monkeypatch.setenv("FLYTE_MULTIGPU_BUNDLE_MAX_SIZE", "100Ki")
    assert_refused(tmp_path, data, "than 100 KiB.*FLYTE_MULTIGPU_BUNDLE_MAX_SIZE")


def test_a_bomb_is_refused_in_bounded_memory(tmp_path, monkeypatch):
    monkeypatch.setenv("FLYTE_MULTIGPU_BUNDLE_MAX_SIZE", "200Mi")
    bomb = header_only(tarfile.REGTYPE, 150 * 2**20) + gzip.compress(bytes(2**20)) * 1000
    result = result_of(start_installer(upload(tmp_path, bomb), tmp_path / "dest"))
    assert "more than 200 MiB" in result["error"]
    assert result["peak_mib"] < 80


def test_damage_anywhere_in_the_tar_data_never_escapes_as_another_error(tmp_path):
    sound, chance, refused = tar_bytes(entry("é" * 60, b"x"), symlink("l", "t" * 200)), random.Random(1), 0
    for attempt in range(200):
        damaged = bytearray(sound)
        damaged[chance.randrange(3500)] = chance.randrange(256)
        try:
            install(upload(tmp_path, gzip.compress(damaged)), str(tmp_path / f"dest{attempt}"))
        except BundleError as error:
            assert not error.recoverable
            refused += 1
    assert refused > 50


@pytest.mark.parametrize("uri", ["s3://bucket/code.zip", "{{ .remote_package_path }}", ""])
def test_an_address_that_names_no_bundle(tmp_path, uri):
    with pytest.raises(BundleError, match="is not a code bundle") as caught:
        install(uri, str(tmp_path))
    assert not caught.value.recoverable

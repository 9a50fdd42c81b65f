import os
import py_compile
import subprocess
import sys
from importlib.machinery import EXTENSION_SUFFIXES

import pytest

from bundle.bundle_kit import (
    NOBODY,
    directory,
    entry,
    fast_execute,
    install_unprivileged,
    needs_root,
    snapshot,
    symlink,
    targz,
    upload,
)
from flytekitplugins.multigpu.bundle import BundleError, install

ARCHIVE = targz(entry("train.py", b"version = 1\n"))
NEXT_ARCHIVE = targz(entry("train.py", b"version = 2\n"))
PRINT_VERSION = [sys.executable, "-c", "import train; print(train.version)"]


@pytest.mark.parametrize(
    ("dest_dir", "expected"), [(None, "cwd"), ("", "cwd"), (".", "cwd"), ("a/b", "cwd/a/b"), ("~/x", "home/x")]
)
def test_the_destination_is_resolved_and_created(tmp_path, monkeypatch, dest_dir, expected):
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert install(upload(tmp_path, ARCHIVE), dest_dir).destination == str(tmp_path / expected)
    assert os.listdir(tmp_path / expected) == ["train.py"]


@pytest.mark.parametrize("dest_dir", ["~no-such-user/x", "{{ .dest_dir }}", "file", "file/below"])
def test_an_impossible_destination_is_named(tmp_path, monkeypatch, dest_dir):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(BundleError, match="--destination-dir") as caught:
        install(upload(tmp_path, ARCHIVE), dest_dir)
    assert dest_dir in str(caught.value)


@pytest.mark.parametrize("below", ["", "missing"])
def test_a_read_only_destination_gives_one_error_with_the_remedy(public, below):
    (public / "dest").mkdir(mode=0o555)
    error = install_unprivileged(upload(public, ARCHIVE), public / "dest" / below)["error"]
    assert all(text in error for text in (str(public / "dest" / below), "Permission denied", "--destination-dir"))


@needs_root
@pytest.mark.parametrize("root_name", ["/", "", "."])
def test_another_users_writable_destination_keeps_its_metadata(public, root_name):
    for path in (public / "dest", public / "dest/pkg"):
        path.mkdir()
        path.chmod(0o777)
    (public / "dest/pkg/a.py").write_text("from the image")
    uri = upload(public, targz(directory(root_name, 0o700), directory("pkg", 0o700), entry("pkg/a.py", b"new")))
    assert install_unprivileged(uri, public / "dest")["extracted"]
    status = (public / "dest").stat()
    assert (status.st_mode & 0o7777, status.st_uid, (public / "dest/pkg/a.py").read_text()) == (0o777, 0, "new")


def test_the_root_entry_does_not_change_ones_own_destination(tmp_path):
    (tmp_path / "dest").mkdir(mode=0o750)
    install(upload(tmp_path, targz(directory(".", 0o777), entry("a", mode=0o6755))), str(tmp_path / "dest"))
    assert [(tmp_path / name).stat().st_mode & 0o7777 for name in ("dest", "dest/a")] == [0o750, 0o755]


def test_read_only_members_can_be_replaced_without_privilege(public):
    for content in (b"one", b"two"):
        uri = upload(public, targz(directory("frozen", 0o555), entry("frozen/a", content, mode=0o444)))
        assert "error" not in install_unprivileged(uri, public / "dest")
    assert (public / "dest/frozen/a").read_bytes() == b"two"
    assert (public / "dest/frozen").stat().st_mode & 0o777 == 0o555


def test_the_images_files_are_kept_or_replaced_as_by_tar(tmp_path):
    uri = upload(
        tmp_path,
        targz(entry("same", b"new"), entry("was-link"), entry("was-empty"), directory("was-file"), symlink("l", "x")),
    )
    for root in (tmp_path / "ours", tmp_path / "tar"):
        (root / "was-empty").mkdir(parents=True)
        (root / "was-link").symlink_to("kept")
        for name in ("kept", "same", "was-file", "l"):
            (root / name).write_text("old")
        os.utime(root / "kept", (1, 1))
    subprocess.run(["tar", "-xf", uri, "-C", tmp_path / "tar"], check=True)
    install(uri, str(tmp_path / "ours"))
    assert snapshot(tmp_path / "ours") == snapshot(tmp_path / "tar")


def test_a_full_directory_in_a_files_place_is_an_error(tmp_path):
    (tmp_path / "dest/train.py/precious").mkdir(parents=True)
    with pytest.raises(BundleError, match=r"dest/train\.py.*in the way"):
        install(upload(tmp_path, ARCHIVE), str(tmp_path / "dest"))
    assert list(snapshot(tmp_path / "dest")) == ["train.py", "train.py/precious"]


def test_nothing_is_written_through_an_earlier_bundles_link(tmp_path):
    (tmp_path / "outside").mkdir()
    install(upload(tmp_path, targz(symlink("pkg", "../outside"))), str(tmp_path / "dest"))
    install(upload(tmp_path, targz(entry("pkg/a.py"))), str(tmp_path / "dest"))
    assert (os.listdir(tmp_path / "outside"), os.listdir(tmp_path / "dest/pkg")) == ([], ["a.py"])


def test_a_second_install_leaves_a_running_commands_files_alone(tmp_path):
    uri, path = upload(tmp_path, ARCHIVE), tmp_path / "dest/train.py"
    install(uri, str(path.parent))
    with path.open() as in_use:
        install(uri, str(path.parent))
        assert os.path.samestat(os.fstat(in_use.fileno()), path.stat())


@pytest.mark.parametrize("case", ["plain", "overwritten by tar", "prefix"])
def test_bytecode_of_the_same_size_and_date_is_not_used(tmp_path, monkeypatch, case):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    if case == "prefix":
        monkeypatch.setenv("PYTHONPYCACHEPREFIX", str(tmp_path / "bytecode"))
    destination, next_uri = tmp_path / "dest", upload(tmp_path, NEXT_ARCHIVE)
    assert fast_execute(upload(tmp_path, ARCHIVE), destination, *PRINT_VERSION).stdout == "1\n"
    assert list(tmp_path.rglob("train.*.pyc"))
    if case == "overwritten by tar":
        subprocess.run(["tar", "-xf", next_uri, "-C", destination], check=True)
    assert fast_execute(next_uri, destination, *PRINT_VERSION).stdout == "2\n"


@needs_root
def test_bytecode_that_cannot_be_removed_is_not_used(public):
    destination = public / "dest"
    install(upload(public, ARCHIVE), str(destination))
    py_compile.compile(destination / "train.py", invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP)
    os.chown(destination, NOBODY, NOBODY)
    assert "error" not in install_unprivileged(upload(public, NEXT_ARCHIVE), destination)
    assert subprocess.check_output(PRINT_VERSION, cwd=destination) == b"2\n"


def test_a_full_destination_disk(tmp_path, small_disk):
    with pytest.raises(BundleError, match=r"small-disk/big.*disk is full") as caught:
        install(upload(tmp_path, targz(entry("big", bytes(2**21)))), str(small_disk))
    assert caught.value.recoverable
    assert os.listdir(small_disk) == []


def test_top_level_names(tmp_path):
    modules = ["a.py", "pkg/__init__.py", "space/deep/m.py", "ext.cpython-311-x86_64-linux-gnu.so"]
    others = ["data/x.csv", "not-a-name.py", "a.b.py", "README.md", "__pycache__/a.cpython-311.pyc"]
    uri = upload(tmp_path, targz(*map(entry, modules + others), symlink("alias", "pkg"), symlink("dangling", "x")))
    assert install(uri, str(tmp_path / "dest")).top_level == ("a", "alias", "ext", "pkg", "space")


@pytest.mark.parametrize(
    ("older", "bundled", "module"),
    [
        (["train/__init__.py", "train/__init__.pyc"], "train.py", "train"),
        ([f"train{EXTENSION_SUFFIXES[0]}", "train.so"], "train.py", "train"),
        (["app/train/__init__.py"], "app/train.py", "app.train"),
        (["train/__init__.abi3.so"], "train/__init__.py", "train"),
        (["app.py", "app.pyc"], "app/train.py", "app.train"),
    ],
)
def test_no_older_file_hides_a_module_and_none_is_deleted(tmp_path, older, bundled, module):
    destination = tmp_path / "dest"
    kept = ["train/data.csv", "other.so", "trainer/__init__.py"]
    for rounds in 1, 2:
        for path in older + kept:
            (destination / path).parent.mkdir(parents=True, exist_ok=True)
            (destination / path).write_text("raise SystemExit('older')")
        install(upload(tmp_path, targz(entry(bundled, b"print('bundled')"))), str(destination))
        ran = subprocess.run([sys.executable, "-Sc", f"import {module}"], cwd=destination, capture_output=True)
        assert ran.stdout == b"bundled\n", ran.stderr
        assert len([*destination.rglob("*.before-bundle-*")]) == rounds * len(older)
        assert all((destination / path).exists() for path in kept)


def test_a_linked_package_that_hides_a_module_is_set_aside_as_a_link(tmp_path):
    install(upload(tmp_path, targz(entry("__init__.py"))), str(tmp_path / "elsewhere"))
    install(upload(tmp_path, targz(symlink("train", "../elsewhere"))), str(tmp_path / "dest"))
    install(upload(tmp_path, ARCHIVE), str(tmp_path / "dest"))
    assert sorted(os.listdir(tmp_path / "dest")) == ["train.before-bundle-1", "train.py"]
    assert os.listdir(tmp_path / "elsewhere") == ["__init__.py"]


def test_older_files_that_hide_nothing_stay(tmp_path):
    older = ["train.pyc", "pkg.py", "space/__init__.py", "space.py", "data.py"]
    install(upload(tmp_path, targz(*map(entry, older))), str(tmp_path / "dest"))
    bundled = ["train.py", "pkg/__init__.py", "space/model.py", "data/rows.csv"]
    install(upload(tmp_path, targz(*map(entry, bundled))), str(tmp_path / "dest"))
    assert all((tmp_path / "dest" / path).exists() for path in older + bundled)

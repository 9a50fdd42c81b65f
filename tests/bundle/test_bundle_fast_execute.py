import gzip
import os
import signal
import subprocess
import sys

import pytest

from bundle.bundle_kit import cache_files, cli, entry, fast_execute, snapshot, targz, upload
from flytekitplugins.multigpu.bundle import FastExecute, install

ARCHIVE = targz(entry("train.py", b"version = 'bundle'\n"))
URI = "s3://bucket/fast0.tar.gz"


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (f"pyflyte-fast-execute --additional-distribution {URI} --dest-dir . --", FastExecute(URI, ".")),
        (f"/bin/pyflyte-fast-execute --dest-dir=/a=b --additional-distribution={URI} --", FastExecute(URI, "/a=b")),
        (f"pyflyte-fast-execute --additional-distribution {URI}", FastExecute(URI, None)),
    ],
)
def test_split_takes_the_prefix(line, expected):
    rest = ["run", "--dest-dir", "x", "--", "y"]
    assert FastExecute.split([*line.split(), *rest]) == (expected, rest)


@pytest.mark.parametrize(
    "line",
    [
        "",
        "pyflyte-execute --inputs x",
        "pyflyte-fast-execute --dest-dir . -- run",
        "pyflyte-fast-execute --additional-distribution",
        f"pyflyte-fast-execute --additional-distribution {URI} --new-flag 1 -- run",
    ],
)
def test_split_leaves_anything_else(line):
    assert FastExecute.split(line.split()) == (None, line.split())


@pytest.mark.parametrize("destination_flags", [[], ["--dest-dir", "."]])
def test_the_command_is_the_one_that_flytekit_runs(tmp_path, monkeypatch, capfd, destination_flags):
    from flytekit.bin.entrypoint import fast_execute_task_cmd

    monkeypatch.setattr(signal, "signal", lambda *arguments: None)  # flytekit would take over pytest's SIGTERM.
    flags = ["--additional-distribution", upload(tmp_path, ARCHIVE), *destination_flags]
    arguments = [*flags, "--", "echo", "--inputs", "i", "--resolver", "map", "--", "--resolver", "inner"]
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit):
        fast_execute_task_cmd.main(arguments)
    assert cli("fast-execute", *arguments).stdout.splitlines() == capfd.readouterr().out.splitlines()[-1:]


def test_links_arrive_as_under_flytekit_with_and_without_dereferencing(tmp_path):
    from flytekit.constants import CopyFileDetection
    from flytekit.tools.fast_registration import FastPackageOptions, download_distribution, fast_package

    source = tmp_path / "source"
    (source / "empty").mkdir(parents=True)
    (source / "real.py").write_text("inner")
    (tmp_path / "outer.py").write_text("outer")
    (source / "inner.py").symlink_to("real.py")
    (source / "outward.py").symlink_to(tmp_path / "outer.py")
    for number, (dereference, options) in enumerate(
        [(True, FastPackageOptions([], copy_style=CopyFileDetection.ALL)), (True, None), (False, None)]
    ):
        if not dereference:
            (source / "dangling.py").symlink_to("gone.py")
        output, stock, ours = (tmp_path / f"{name}{number}" for name in ("output", "stock", "ours"))
        output.mkdir(), stock.mkdir()
        archive = fast_package(source, output, dereference, options)
        download_distribution(archive, str(stock))
        (stock / os.path.basename(archive)).unlink()
        install(archive, str(ours))
        assert snapshot(ours) == snapshot(stock)
        assert (ours / "outward.py").is_symlink() != dereference
    assert len(cache_files("*.bundle")) == 3


def test_script_mode_is_unpacked_and_a_pickle_is_only_copied(tmp_path):
    pickle = gzip.compress(b"a pickled task")
    install(upload(tmp_path, ARCHIVE, "script_mode.tar.gz"), str(tmp_path / "dest"))
    assert install(upload(tmp_path, pickle, "pkl.gz"), str(tmp_path / "dest")).top_level == ()
    assert sorted(os.listdir(tmp_path / "dest")) == ["pkl.gz", "train.py"]
    assert (tmp_path / "dest/pkl.gz").read_bytes() == pickle


def test_the_bundle_wins_over_an_older_copy_on_the_import_path(tmp_path, monkeypatch):
    (tmp_path / "old").mkdir()
    (tmp_path / "old/train.py").write_text("version = 'image'")
    (tmp_path / "old/helper.py").touch()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "old"))
    script = "import helper, os, train; print(train.version, os.getcwd())"
    result = fast_execute(upload(tmp_path, ARCHIVE), tmp_path / "dest", sys.executable, "-c", script, cwd=tmp_path)
    assert result.stdout == f"bundle {tmp_path}\n"


@pytest.mark.parametrize(
    ("command", "status"),
    [(["sh", "-c", "exit 7"], 7), (["sh", "-c", "kill -PIPE $$"], -signal.SIGPIPE), (["no-such-program"], 127)],
)
def test_the_commands_ending_is_passed_on(tmp_path, command, status):
    assert fast_execute(upload(tmp_path, ARCHIVE), tmp_path / "dest", *command).returncode == status


def test_without_a_bundle_the_command_just_runs():
    assert cli("fast-execute", "--", "echo", "--resolver", "r").stdout == "--resolver r\n"


def test_a_missing_bundle_is_one_line_and_the_command_does_not_run(tmp_path):
    result = fast_execute(tmp_path / "gone.tar.gz", tmp_path / "dest", "echo", "ran")
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert "BundleError" in result.stderr


def test_a_local_install_imports_nothing_slow(tmp_path):
    script = (
        "import sys; from flytekitplugins.multigpu.bundle import install; install(*sys.argv[1:]);"
        "print(sorted({'flytekit', 'fsspec', 'torch', 'asyncio', 'click'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, upload(tmp_path, ARCHIVE), tmp_path / "d"]) == b"[]\n"

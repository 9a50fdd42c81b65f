"""A value that is out of range is refused where it is written, with the field and the range."""

import gzip
import io
import json
import tarfile
from datetime import timedelta
from types import SimpleNamespace

import pytest

from flytekitplugins.multigpu import ElasticTorch, RunPolicy, Timeouts, slow_section
from flytekitplugins.multigpu.adapters.shared import held_outputs
from flytekitplugins.multigpu.bundle.errors import BadArchive
from flytekitplugins.multigpu.bundle.unpack import unpack_tar
from flytekitplugins.multigpu.cli import pod
from flytekitplugins.multigpu.protocol.failure import Failure
from flytekitplugins.multigpu.report.core import model
from flytekitplugins.multigpu.settings.platform import SettingError, resolve
from flytekitplugins.multigpu.system import logs


@pytest.mark.parametrize(
    ("write", "complaint"),
    [
        (lambda: ElasticTorch(max_restarts=2**31), "max_restarts .* at most 2,147,483,647"),
        (lambda: ElasticTorch(nnodes=2, run_policy=RunPolicy(backoff_limit=2**31)), "backoff_limit .* at most 2,147"),
        (lambda: ElasticTorch(nnodes=4096, spares=1), "nnodes and spares together can be at most 4,096 pods"),
        (lambda: ElasticTorch(skip_checks=["$(HOME)"]), "skip_checks holds"),
        (lambda: ElasticTorch(skip_checks=["{{ .input }}"]), "skip_checks holds"),
        (lambda: ElasticTorch(skip_checks=["disk\0"]), "skip_checks holds"),
        (lambda: Timeouts(hang="21d"), "hang must be at most 20 days"),
        (lambda: Timeouts(collective=timedelta(days=21)), "collective must be at most 20 days"),
        (lambda: slow_section("merge", timeout="21d"), "timeout must be at most 20 days"),
        (lambda: Timeouts(shutdown=1e19), "shutdown must be at most 3,650 days"),
        (lambda: Timeouts(total=10**400), "total must be at most 3,650 days"),
        (lambda: Timeouts(node_lost="30ms"), "node_lost must be at least 0.4 s"),
    ],
)
def test_refusals(write, complaint):
    with pytest.raises(ValueError, match=complaint):
        write()


def test_the_ends_of_each_range_are_accepted():
    limits = Timeouts(hang="20d", idle="off", total="90d", node_lost=0.4)
    job = ElasticTorch(max_restarts=2**31 - 1, timeouts=limits, skip_checks=["gpu-*", "fleet.checks:ib"]).request()
    with pytest.raises(SettingError, match="FLYTE_MULTIGPU_TIMEOUT_HANG: hang must be at most 20 days"):
        resolve(job, {"FLYTE_MULTIGPU_TIMEOUT_HANG": "3000h"})


def test_a_task_that_was_registered_with_such_a_limit_still_starts():
    flags = [
        "--launcher=torch",
        "--timeout=hang=1814400.0",
        "--timeout=node_lost=0.03",
        "--timeout=idle=inf",
        "--",
        "x",
    ]
    assert pod.command.make_context("pod", flags).params["timeouts"] == Timeouts(hang="20d", node_lost=0.4, idle="off")


def test_an_error_is_capped_in_bytes():
    text = "\udcff" + "😀" * 1_000_000
    stored = model.dump(model.Cause.of(Failure("ValueError", text, detail=text))).encode()
    assert len(stored) < 50_000
    assert json.loads(stored)["detail"].startswith("\udcff😀")


def test_a_return_value_that_the_backend_may_not_read_is_warned_of(capsys):
    held_outputs.warn_if_large(2**20)
    assert capsys.readouterr().err == ""
    held_outputs.warn_if_large(100 * 2**20)
    assert "100.0 MB" in capsys.readouterr().err


@pytest.mark.parametrize("piece", [1, 1000, 65536, 10**6])
def test_a_long_line_is_split_at_the_limit_and_is_not_read_again_for_each_byte(piece, monkeypatch):
    looks, without_redraws = [], logs._without_redraws
    monkeypatch.setattr(logs, "_without_redraws", lambda line: looks.append(line) or without_redraws(line))
    data, splitter = b"x" * 140_000 + b"\n", logs.LineSplitter()
    lines = [line for at in range(0, len(data), piece) for line in splitter.feed(data[at : at + piece], 0)]
    assert list(map(len, lines)) == [65536, 65536, 8928]
    assert len(looks) < 10


@pytest.mark.parametrize(("most", "is_refused"), [(11_999, True), (12_000, False)])
def test_too_many_entries_are_refused_before_most_are_unpacked(most, is_refused):
    header = tarfile.TarInfo("same")
    header.size, header.mtime = 1, 0.5  # Which takes an extended header, as in flytekit's bundles.
    archive = io.BytesIO(gzip.compress((header.tobuf() + bytes(512)) * 12_000 + bytes(1024), 1))
    written = []
    writer, settings = SimpleNamespace(size=0, write=written.append), SimpleNamespace(max_entries=most, max_size=2**30)
    if is_refused:
        with pytest.raises(BadArchive, match="more than 11,999 entries"):
            unpack_tar(archive, writer, settings)
    else:
        unpack_tar(archive, writer, settings)
    assert len(written) == (4999 if is_refused else 12_000)

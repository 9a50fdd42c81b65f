"""Pods' files become one directory, on real folders and without ranks."""

import os
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flytekitplugins.multigpu.outputs.agent import writers
from flytekitplugins.multigpu.outputs.agent.collector import Collector
from flytekitplugins.multigpu.outputs.core import merging, records
from flytekitplugins.multigpu.outputs.core.records import (
    CollectorAwaits,
    CollectorOrder,
    RankFolders,
    Source,
    Stamp,
    Upload,
)
from flytekitplugins.multigpu.storage import blobs


def fill(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)
    return str(directory)


def collect(tmp_path, returned, pod_began=0.0, after_upload=lambda: None):
    """`returned` has each pod's directory. Gives what the pods add to rank 0's upload."""
    prefix, stored = str(tmp_path / "records"), tmp_path / "stored"
    upload = Upload(returned[0], str(stored), True, "o0", "current", "out", records.take_stamps(returned[0]))
    blobs.write(blobs.join(prefix, records.UPLOADS), records.encode([upload]))
    after_upload()
    collectors = []
    for rank, path in enumerate(returned):
        folders = RankFolders(rank, {"current": str(tmp_path / f"pod{rank}")}, {"o0": path} if path else {})
        collectors.append(Collector(CollectorOrder(prefix, rank, len(returned), (folders,), pod_began)))
    for step in (Collector.list_files, Collector.compare, Collector.upload):
        for collector in collectors:
            step(collector)
    return {str(path.relative_to(stored)): path.read_text() for path in stored.rglob("*") if path.is_file()}


def test_equal_files_count_once_and_different_ones_are_all_kept(tmp_path):
    pods = [{"same": "1", "a.csv": "1"}, {"same": "1", "a.csv": "2", "b": "x"}, {"a.csv": "2", "b": "y", "same/c": ""}]
    added = collect(tmp_path, [fill(tmp_path / f"pod{n}/out", files) for n, files in enumerate(pods)])
    assert added == {"a.rank-1.csv": "2", "b": "x", "b.rank-2": "y", "same.rank-2/c": ""}


def test_a_volume_that_pods_share_is_neither_read_nor_sent_again(tmp_path):
    volume = fill(tmp_path / "volume", {"model": "weights"})
    assert merging.to_compare([Source(0, rank, volume, records.take_stamps(volume)) for rank in (0, 1)]) == set()
    assert collect(tmp_path, [volume] * 3) == {}


def test_files_on_different_volumes_are_compared_though_size_time_and_inode_agree(tmp_path, monkeypatch):
    folder, sources = fill(tmp_path / "out", {"result": "1"}), []
    for rank in (0, 1):
        monkeypatch.setattr(records.volumes, "identify", lambda path, rank=rank: f"tmpfs {rank}")
        sources.append(Source(0, rank, folder, records.take_stamps(folder)))
    assert merging.to_compare(sources) == {(0, "result", 1)}


def test_a_draft_that_is_renamed_after_the_upload_is_stored_once(tmp_path):
    def finish():
        fill(tmp_path / "stored", {"rows.tmp": "rows", "cleaned-up": "kept"})
        (tmp_path / "out/rows.tmp").rename(tmp_path / "out/rows")
        (tmp_path / "out/cleaned-up").unlink()

    folder = fill(tmp_path / "out", {"rows.tmp": "rows", "cleaned-up": "kept"})
    assert collect(tmp_path, [folder], after_upload=finish) == {"rows": "rows", "cleaned-up": "kept"}


def test_a_stand_in_that_another_rank_returns_adds_nothing_of_its_own(tmp_path):
    fill(tmp_path / "pod1", {"private": "", "out/part-1": "rows"})
    dataset = fill(tmp_path / "dataset", {"old": ""})
    began = os.stat(f"{dataset}/old").st_ctime + 1
    returned = [fill(tmp_path / "pod0/out", {"part-0": ""}), str(tmp_path / "pod1"), dataset, None]
    assert collect(tmp_path, returned, began) == {"part-1": "rows"}


names = st.lists(st.sampled_from(["a", "a.rank-1", "b.txt"]), min_size=1, max_size=2).map("/".join)
trees = st.dictionaries(names, st.sampled_from("xy")).filter(
    lambda tree: not any(other.startswith(f"{name}/") for name in tree for other in tree)
)


@settings(max_examples=300, derandomize=True, database=None, deadline=None)
@given(st.lists(trees, min_size=1, max_size=4))
def test_no_content_is_lost_and_no_two_files_get_in_each_others_way(pods):
    sources = [Source(0, n, "", dict.fromkeys(tree, Stamp(1, n, n)), tree) for n, tree in enumerate(pods)]
    placed = list(merging.place(sources))
    stored = [each.stored_name for each in placed]
    assert sorted((each.name, each.source.digests[each.name]) for each in placed) == sorted(
        {item for tree in pods for item in tree.items()}
    )
    assert len(set(stored)) == len(stored)
    assert not any(other.startswith(f"{name}/") for name in stored for other in stored)
    assert all(each.stored_name == each.name for each in placed if each.source.rank == 0)


@pytest.mark.parametrize("script", ["sleep 600", "while :; do head -c 99999 /dev/zero >>data; sleep 0.02; done"])
def test_a_sleeping_daemon_is_left_behind_and_an_endless_writer_is_an_error(tmp_path, script):
    with subprocess.Popen(["sh", "-c", script if "while" in script else f"exec {script}"], cwd=tmp_path) as process:
        try:
            order = CollectorAwaits((process.pid,), quiet_timeout=2.0, timeout=1.0)
            if "while" in script:
                with pytest.raises(writers.StillWriting, match=f"process {process.pid}"):
                    writers.wait(order, [str(tmp_path)], lambda: None)
            else:
                writers.wait(order, [str(tmp_path)], lambda: None)
            assert process.poll() is None
        finally:
            process.kill()

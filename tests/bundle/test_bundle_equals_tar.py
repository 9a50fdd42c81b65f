import contextlib
import os
import subprocess
import tarfile
import tempfile
from pathlib import Path

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from bundle.bundle_kit import directory, entry, hard_link, snapshot, symlink, targz, upload
from flytekitplugins.multigpu.bundle import BundleError, install

QUICK = settings(
    max_examples=80, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)

names = st.one_of(
    st.text("ab .-\\*\n'é日\udcff", min_size=1, max_size=6).filter(lambda name: name not in (".", "..")),
    st.sampled_from(["x" * 255, "é" * 120, "__pycache__", "m.py"]),
)
files = st.tuples(st.just("file"), st.binary(max_size=1500), st.sampled_from([0o644, 0o755, 0o600, 0o444, 0o777]))
links = st.tuples(st.just("link"), st.one_of(names, st.sampled_from(["..", "../../up", "/nowhere/at/all", "."])))
nodes = st.recursive(
    st.one_of(files, links, st.just(("hard link",))),
    lambda children: st.tuples(
        st.just("directory"), st.sampled_from([None, 0o755, 0o700, 0o775]), st.dictionaries(names, children, max_size=4)
    ),
    max_leaves=12,
)


def flatten(children, prefix, entries):
    for name, (kind, *details) in children.items():
        path = prefix + name
        if kind == "file":
            entries.append(entry(path, details[0], mode=details[1]))
        elif kind == "link":
            entries.append(symlink(path, details[0]))
        elif kind == "hard link":
            entries += [hard_link(path, header.name) for header, _ in entries if header.isreg()][-1:]
        else:
            entries += [directory(path, details[0])] if details[0] else []
            flatten(details[1], f"{path}/", entries)
    return entries


@QUICK
@given(
    st.dictionaries(names, nodes, min_size=1, max_size=5),
    st.sampled_from(["", "./"]),
    st.sampled_from([tarfile.PAX_FORMAT, tarfile.GNU_FORMAT]),
)
def test_the_result_equals_tar(tree, prefix, format):
    with tempfile.TemporaryDirectory() as scratch:
        uri = upload(scratch, targz(entry("always"), *flatten(tree, prefix, []), format=format))
        os.mkdir(f"{scratch}/tar")
        subprocess.run(["tar", "-xf", uri, "-C", f"{scratch}/tar"], check=True, capture_output=True)
        for destination in ("cold", "warm", "warm"):
            install(uri, f"{scratch}/{destination}")
            assert snapshot(f"{scratch}/{destination}") == snapshot(f"{scratch}/tar")


few_paths = st.lists(st.sampled_from(["a", "b", "..", "."]), min_size=1, max_size=3).map("/".join)
any_entry = st.one_of(
    st.builds(entry, few_paths, st.just(b"new")),
    st.builds(directory, few_paths, st.just(0o700)),
    st.builds(symlink, few_paths, st.sampled_from(["../outside", "../outside/a", "..", "a"])),
    st.builds(hard_link, few_paths, st.one_of(few_paths, st.just("../outside/a"))),
)


@QUICK
@given(st.lists(st.lists(any_entry, min_size=1, max_size=3), min_size=1, max_size=3))
def test_no_series_of_bundles_changes_anything_outside(bundles):
    with tempfile.TemporaryDirectory() as store, tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "outside").mkdir()
        Path(scratch, "outside/a").write_text("old")
        before = snapshot(scratch)
        for entries in bundles:
            with contextlib.suppress(BundleError):
                install(upload(store, targz(*entries)), f"{scratch}/dest")
        assert {name: facts for name, facts in snapshot(scratch).items() if not name.startswith("dest")} == before


def test_sparse_files_and_repeated_names_equal_tar(tmp_path):
    with (tmp_path / "holes").open("wb") as file:
        file.seek(3 * 2**20)
        file.write(b"end")
    os.utime(tmp_path / "holes", (1e9, 1e9))
    subprocess.run(["tar", "-cSzf", "sparse.tar.gz", "holes"], cwd=tmp_path, check=True)
    repeated = upload(tmp_path, targz(entry("a", b"1"), hard_link("b", "a"), entry("a", b"2")))
    (tmp_path / "tar").mkdir()
    for uri in (str(tmp_path / "sparse.tar.gz"), repeated):
        subprocess.run(["tar", "-xf", uri, "-C", tmp_path / "tar"], check=True)
        install(uri, str(tmp_path / "ours"))
    assert snapshot(tmp_path / "ours") == snapshot(tmp_path / "tar")

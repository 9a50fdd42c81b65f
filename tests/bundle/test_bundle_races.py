import random
import signal

from bundle.bundle_kit import DEADLINE, cache_files, cli, entry, result_of, snapshot, start_installer, targz, upload
from flytekitplugins.multigpu.bundle import install

FILES = {f"pkg{index % 7}/m{index}.py": random.Random(index).randbytes(2000) for index in range(150)}
ARCHIVE = targz(*(entry(name, content) for name, content in FILES.items()))
TOTAL = sum(map(len, FILES.values()))


def contents(destination):
    return {name: facts[3] for name, facts in snapshot(destination).items() if facts[0] == "file"}


def release(processes):
    for process in processes:
        process.stdin.write("\n")
        process.stdin.flush()


def test_32_processes_with_random_kills_all_see_the_tree_of_one_extraction(tmp_path):
    uri, destination, publications = upload(tmp_path, ARCHIVE), tmp_path / "dest", tmp_path / "publications"
    common = {"pause_at_start": True, "publications": str(publications)}
    chance = random.Random(4)
    steps = [*chance.sample(range(1, 30), 6), *chance.sample(range(30, 150), 6)]
    victims = [start_installer(uri, destination, killed_at_step=step, **common) for step in steps]
    survivors = [start_installer(uri, destination, **common) for _ in range(20)]
    assert [process.stdout.readline() for process in victims + survivors] == ["paused\n"] * 32
    release(victims + survivors)

    results = [result_of(process) for process in survivors]
    for process in victims:
        process.communicate(timeout=DEADLINE)
    assert {process.returncode for process in victims} == {-signal.SIGKILL}
    assert {result["bytes_seen"] for result in results} == {TOTAL}
    assert contents(destination) == FILES
    assert publications.read_text() == "published\n"


def test_a_waiter_takes_over_from_a_killed_extractor(tmp_path):
    uri, destination = upload(tmp_path, ARCHIVE), tmp_path / "dest"
    holder = start_installer(uri, destination, pause_at_write=75)
    assert holder.stdout.readline() == "paused\n"
    waiters = [start_installer(uri, destination, announce_lock=True) for _ in range(7)]
    assert [process.stdout.readline() for process in waiters] == ["locking\n"] * 7
    assert (contents(destination), cache_files("*.bundle")) == ({}, [])
    holder.kill()
    holder.communicate()

    results = [result_of(process) for process in waiters]
    assert sum(result["extracted"] for result in results) == sum(result["downloaded"] for result in results) == 1
    assert {result["bytes_seen"] for result in results} == {TOTAL}
    assert [path.suffix for path in sorted(cache_files(), key=lambda path: path.suffix)] == [".alias", ".bundle"]


def test_a_half_filled_destination_is_finished(tmp_path):
    uri, destination = upload(tmp_path, ARCHIVE), tmp_path / "dest"
    filler = start_installer(uri, destination, pause_before_placing="pkg0/m70.py")
    assert filler.stdout.readline() == "paused\n"
    filler.kill()
    filler.communicate()
    assert contents(destination) != FILES
    assert not install(uri, str(destination)).extracted
    assert contents(destination) == FILES


def test_an_entry_in_use_is_never_evicted(tmp_path, monkeypatch):
    user = start_installer(upload(tmp_path, ARCHIVE), tmp_path / "dest", pause_before_placing="pkg0/m70.py")
    assert user.stdout.readline() == "paused\n"
    [in_use] = cache_files("*.bundle")
    monkeypatch.setenv("FLYTE_MULTIGPU_CACHE_MAX_SIZE", "1")
    install(upload(tmp_path, targz(entry("other"))), str(tmp_path / "other"))
    assert cli("cache", "prune", "--all").stdout.endswith("1 kept.\n")
    assert cache_files("*.bundle") == [in_use]
    release([user])
    assert result_of(user)["bytes_seen"] == TOTAL


def test_prune_clears_what_a_killed_extractor_left_but_not_a_live_ones_work(tmp_path):
    holder = start_installer(upload(tmp_path, ARCHIVE), tmp_path / "dest", pause_at_write=75)
    assert holder.stdout.readline() == "paused\n"
    cli("cache", "prune", check=True)
    assert len(cache_files("*.partial")) == 1
    holder.kill()
    holder.communicate()
    cli("cache", "prune", check=True)
    assert cache_files() == []

"""Shared memory, semaphores and locks that a killed round has made are removed, and nobody else's."""

import _multiprocessing
import _posixshmem
import contextlib
import ctypes
import fcntl
import mmap
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import time
import uuid
from pathlib import Path

import pytest

from flytekitplugins.multigpu import ElasticTorch
from flytekitplugins.multigpu.leftovers.agent.clearing import clear
from flytekitplugins.multigpu.leftovers.agent.sightings import Sightings
from flytekitplugins.multigpu.leftovers.core import system_v
from flytekitplugins.multigpu.leftovers.core.ledger import Ledger, Made
from flytekitplugins.multigpu.leftovers.rank import locks, shared_memory
from harness import needs_root
from toolkit import count_run, own_rank, shared, wait_for

NEW = os.O_CREAT | os.O_EXCL
NEW_ID = 0o3600


@pytest.fixture
def ledger(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Ledger(str(tmp_path / "ledger"))


@pytest.fixture
def name():
    """For blocks, and as a number for System V. Whatever has it is removed afterwards."""
    name = f"{uuid.uuid4().int % 2**30 + 1}"
    yield name
    for path in Path("/dev/shm").glob(f"*{name}*"):
        path.unlink()
    for table in system_v.TABLES:
        for id, entry in system_v.read(table).items():
            if entry.key == name:
                system_v.remove(table, id)


def killed_after(program, ledger):
    def as_rank():
        locks.install(ledger)
        shared_memory.install(ledger)
        program()
        os.kill(os.getpid(), signal.SIGKILL)

    process = multiprocessing.get_context("fork").Process(target=as_rank)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL


def make_each_kind(name):
    libc = ctypes.CDLL(None)
    libc.sem_open.restype = ctypes.c_void_p
    _posixshmem.shm_open(f"/{name}", NEW | os.O_RDWR, mode=0o600)
    semaphore = _multiprocessing.SemLock(1, 1, 1, f"/{name}", False)
    assert semaphore.acquire()
    assert libc.shm_open(f"/{name}-c".encode(), NEW | os.O_RDWR, 0o600) >= 0
    assert libc.sem_open(f"/{name}-c".encode(), NEW, 0o600, 1)
    assert libc.shmget(int(name), 4096, NEW_ID) >= 0
    assert libc.semget(int(name), 1, NEW_ID) >= 0
    return semaphore


def count_of(name):
    ids = sum(entry.key == name for table in system_v.TABLES for entry in system_v.read(table).values())
    return ids + len(list(Path("/dev/shm").glob(f"*{name}*")))


def test_each_kind_that_python_made_is_removed(ledger, name):
    killed_after(lambda: make_each_kind(name), ledger)
    assert count_of(name) == 6
    assert len(clear(ledger)) == 6
    assert count_of(name) == 0
    assert not os.path.exists(ledger.directory)


def test_what_a_rank_only_attached_to_stays(ledger, name):
    def attach():
        libc = ctypes.CDLL(None)
        _posixshmem.shm_open(f"/{name}", os.O_CREAT | os.O_RDWR, mode=0o600)
        assert libc.shm_open(f"/{name}-c".encode(), NEW | os.O_RDWR, 0o600) == -1
        libc.sem_open(f"/{name}-c".encode(), os.O_CREAT, 0o600, 1)
        assert libc.shmget(int(name), 4096, 0o1600) >= 0
        assert libc.semget(int(name), 1, 0o1600) >= 0

    killed_after(lambda: make_each_kind(name), Ledger("another"))
    killed_after(attach, ledger)
    assert clear(ledger) == []
    assert count_of(name) == 6


def test_a_name_that_another_has_taken_since_stays(ledger, name):
    killed_after(lambda: _posixshmem.shm_open(f"/{name}", NEW | os.O_RDWR, mode=0o600), ledger)
    Path("/dev/shm", name).unlink()
    Path("/dev/shm", name).write_text("another's")
    assert clear(ledger) == []


def test_what_unhooked_processes_make_is_told_from_a_neighbours(ledger, name):
    script = """
import ctypes, mmap, os, sys
name, libc = sys.argv[1], ctypes.CDLL(None)
fd = libc.shm_open(f"/{name}-mapped".encode(), os.O_CREAT | os.O_RDWR, 0o600)
os.ftruncate(fd, 1)
libc.mmap(None, 1, 3, 1, fd, 0), os.close(fd)
libc.shm_open(f"/{name}-open".encode(), os.O_CREAT | os.O_RDWR, 0o600)
libc.sem_open(f"/{name}".encode(), os.O_CREAT, 0o600, 1)
file = open(f"/dev/shm/{name}-plain", "w")
key = int(name) if name.isdecimal() else 0
if key:
    libc.shmget(key, 1, 0o1600), libc.semctl(libc.semget(key, 1, 0o1600), 0, 16, 1)
print(flush=True), input()
"""
    sightings = Sightings(ledger, lambda: {ours.pid})
    with contextlib.ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        ours, neighbour = (
            stack.enter_context(subprocess.Popen([sys.executable, "-c", script, each], **pipes))
            for each in (name, f"x{name}")
        )
        assert ours.stdout.readline() and neighbour.stdout.readline()
        sightings.look_at_files()
        sightings.look_at_system_v()
    assert len(clear(ledger)) == 5
    left = {path.name.replace(name, "") for path in Path("/dev/shm").glob(f"*{name}*")}
    assert left == {"-plain", "x-mapped", "x-open", "sem.x", "x-plain"}
    assert count_of(name) == 5


def test_a_block_that_the_round_was_only_seen_with_stays_while_another_holds_it(ledger, name):
    with open(f"/dev/shm/{name}", "w+b") as file:
        file.truncate(1)
        mapping = mmap.mmap(file.fileno(), 1)
    ledger.add(Made.file("block", file.name)._replace(is_certain=False))
    with mapping:
        assert clear(ledger) == []


def test_held_locks_go_and_markers_data_and_others_locks_stay(ledger):
    import filelock

    class Mutex:
        def __enter__(self):
            Path("busy").touch(exist_ok=False)

    def program():
        program.held = filelock.SoftFileLock("soft"), filelock.FileLock("kernel.lock"), socket.socket(socket.AF_UNIX)
        program.held[0].acquire()
        program.held[1].acquire()
        program.held[2].bind("socket")
        Mutex().__enter__()
        os.mkdir("folder.lock")
        Path("folder.lock/owner").write_text("1")
        os.symlink("host.1", "link.lock")
        open("train.pid", "x").close()
        with filelock.SoftFileLock("released"):
            pass
        fcntl.flock(os.open("flocked.lock", NEW), fcntl.LOCK_EX)
        os.close(os.open("block-1.done", NEW))
        with open("uv.lock", "x") as file:
            file.write("data" * 1000)
        with contextlib.suppress(FileExistsError):
            os.open("anothers.lock", NEW)

    Path("anothers.lock").touch()
    killed_after(program, ledger)
    Path("released").touch()
    clear(ledger)
    assert set(os.listdir()) == {"kernel.lock", "flocked.lock", "released", "block-1.done", "uv.lock", "anothers.lock"}


def test_a_ledger_that_others_can_write_to_is_not_believed(ledger):
    Path("precious").touch()
    ledger.add(Made.file("lock", os.path.abspath("precious")))
    os.chmod(ledger.directory, 0o777)
    assert clear(ledger) == []


@needs_root
@pytest.mark.slow
def test_real_libraries_start_clean_after_a_crash(jobs):
    def train() -> list[str]:
        from multiprocessing.shared_memory import SharedMemory

        import filelock
        import torch
        from torch.utils.file_baton import FileBaton

        if own_rank() == 1:
            wait_for(f"ready-{(run := count_run())}")
            if run == 0:
                os.kill(os.getpid(), signal.SIGKILL)
            return []
        run, found = count_run(), sorted(os.listdir("/dev/shm"))
        block = SharedMemory("sample_cache", create=True, size=4096)
        assert FileBaton(str(shared("lock"))).try_acquire()
        lock = filelock.SoftFileLock(shared("dataset"))
        lock.acquire(timeout=0)
        if run == 0:
            torch.multiprocessing.set_sharing_strategy("file_system")
            train.tensor = torch.ones(8).share_memory_()
            native = "import ctypes, time; ctypes.CDLL(None).sem_open(b'/native', 0o100, 0o600, 1); time.sleep(999)"
            subprocess.Popen([sys.executable, "-c", native])
            while len(list(Path("/dev/shm").glob(".flyte-multigpu-made-*/*"))) < 4:
                time.sleep(0.02)
        shared(f"ready-{run}").touch()
        if run == 0:
            signal.pause()
        return [*found, block.name]

    jobs.cluster_options["isolate"] = True
    job = jobs.start(train, ElasticTorch(nproc_per_node=2))
    assert job.result() == ["sample_cache"]

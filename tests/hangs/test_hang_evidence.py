"""Sections and evidence of work, on real processes but without a job."""

import asyncio
import math
import os
import socket
import subprocess
import sys
import threading
import time

import pytest

from devcluster.waiting import wait_until
from flytekitplugins.multigpu import ElasticTorch, sections, slow_section
from flytekitplugins.multigpu.agent.ranks import Rank
from flytekitplugins.multigpu.hangs.agent import kernel, work
from flytekitplugins.multigpu.hangs.agent.rank_processes import RankProcesses
from flytekitplugins.multigpu.hangs.agent.tracker import RankTracker
from flytekitplugins.multigpu.hangs.core.rank_messages import GroupJoined, RankStatus
from flytekitplugins.multigpu.settings.platform import resolve


@pytest.fixture
def open_now(tmp_path, monkeypatch):
    monkeypatch.setenv(sections.DIRECTORY_VARIABLE, str(tmp_path))
    return lambda: sorted((section.name, section.timeout) for section in sections.open_sections(tmp_path))


def test_sections_nest_decorate_and_close_on_an_exception(open_now):
    @slow_section("inner")
    def fail():
        assert open_now() == [("inner", math.inf), ("outer", 300)]
        raise KeyError

    with slow_section("outer", timeout="5m"):
        with pytest.raises(KeyError):
            fail()
        assert open_now() == [("outer", 300)]
    assert open_now() == []

    @slow_section("coroutine", timeout=5)
    async def look():
        return open_now()

    assert asyncio.run(look()) == [("coroutine", 5)]


@pytest.mark.parametrize(
    ("name", "timeout"), [("x", 0), ("x", -1), ("x", math.nan), ("x", "soon"), (60, None), ("", 1)]
)
def test_a_bad_section_is_refused(name, timeout):
    with pytest.raises(ValueError, match=r"timeout|duration"):
        slow_section(name, timeout)


@pytest.fixture
def run():
    started = []

    def start(code, **options):
        command = [sys.executable, "-c", f"import os, socket, time; print(flush=True)\n{code}"]
        started.append(subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True, **options))
        started[-1].stdout.readline()
        return started[-1].pid

    yield start
    for process in started:
        os.killpg(process.pid, 9)
        process.communicate()


def measurer(pid):
    meter, families = work.WorkMeter(span=1), RankProcesses()

    def measure():
        time.sleep(0.5)
        return meter.measure(time.monotonic(), pid, families.scan({pid: 0}).get(0, []), kernel.tcp_bytes())

    return meter, measure


def sees(measure, *kinds):
    return wait_until(lambda: set(measure()) & set(kinds) or None, 30, lambda: f"no sign of {kinds}")


def test_a_loggers_trickle_is_not_work(run):
    _, measure = measurer(run("while True: print('step 1: loss 0.5', flush=True); time.sleep(0.2)"))
    assert [measure() for _ in range(4)][1:] == [[]] * 3


def test_an_orphaned_grandchild_works_for_its_rank(run):
    code = "if os.fork(): os.wait(); time.sleep(99)\nif os.fork(): os._exit(0)\nwhile True: pass"
    assert sees(measurer(run(code))[1], work.CHILD_CPU, work.CHILD_STARVED)


def test_a_slow_download_into_memory_is_work_unless_the_socket_is_a_librarys(run):
    with socket.create_server(("127.0.0.1", 0)) as server:
        pid = run(f"s = socket.create_connection({server.getsockname()})\nwhile s.recv(1 << 20): pass")
        connection, done = server.accept()[0], threading.Event()

    def serve():
        while not done.wait(0.1):
            connection.sendall(bytes(20_000))

    sender = threading.Thread(target=serve)
    sender.start()
    try:
        meter, measure = measurer(pid)
        assert sees(measure, work.NETWORK)
        meter.machinery_sockets = kernel.sockets_of(pid)
        assert measure() == []
    finally:
        done.set()
        sender.join()
        connection.close()


@pytest.mark.parametrize("uses_cuda", [False, True])
def test_spinning_with_the_gil_held_stops_being_work_after_collective_on_a_gpu(tmp_path, uses_cuda):
    tracker = RankTracker(Rank(0, tmp_path), resolve(ElasticTorch().request(), {}), 0.0)
    tracker.group_joined(1.0, GroupJoined((), ()))
    tracker.heard(1.0, RankStatus(uses_cuda=uses_cuda))
    for now in range(100, 3001, 100):
        tracker.worked(now, [work.CPU, work.GPU])
    assert tracker.state(3000).quiet == (1200 if uses_cuda else 0)


def test_stacks_outside_a_pod_says_where_to_run_it(tmp_path):
    command = [os.path.join(os.path.dirname(sys.executable), "flyte-multigpu"), "stacks"]
    result = subprocess.run(command, env={**os.environ, "TMPDIR": str(tmp_path)}, capture_output=True, text=True)
    assert result.returncode == 1 and "kubectl exec POD -- flyte-multigpu stacks" in result.stderr

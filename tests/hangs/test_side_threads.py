"""Progress is judged for each group and thread, and bytes that move count."""

import functools
import re
import socket
import threading
import time

import pytest

from devcluster.waiting import wait_until
from flytekitplugins.multigpu import ElasticTorch, Timeouts, slow_section
from flytekitplugins.multigpu.hangs.rank import collectives
from flytekitplugins.multigpu.hangs.rank.progress import _sockets
from flytekitplugins.multigpu.hangs.rank.traffic import Traffic
from harness import needs_root
from toolkit import Gang, count_run, shared, wait_for

HANG = 2


def beat_for_ever(gang):
    group = None if gang.on_horovod else gang.library.new_group()
    if gang.on_horovod:  # With two threads, operations without a name would not pair up.
        gang.sum = lambda: gang.library.allreduce(gang.torch.ones(1), name="step")

    def beat():
        while True:
            tensor = gang.torch.ones(10_000)
            if gang.on_horovod:
                gang.library.allreduce_(tensor, name="heartbeat")
            else:
                gang.library.all_reduce(tensor, group=group)
            time.sleep(0.3)

    threading.Thread(target=beat, daemon=True).start()


@pytest.mark.slow
def test_side_threads_neither_make_nor_hide_a_hang(jobs):
    """One job, in which the restart meets the second kind."""

    def side_threads(seconds: float):
        Gang().leave()  # The groups below have the names of those that went before.
        gang = Gang()
        torch, dist = gang.torch, gang.library
        if count_run() == 1:

            def train():
                gang.sum()
                time.sleep(1000 * (gang.rank == 1))
                gang.sum()

            threading.Thread(target=train, daemon=True).start()
            threading.Event().wait()
        beat_for_ever(gang)
        listening, stopping = dist.new_group(), dist.new_group()
        threading.Thread(target=dist.recv, args=(torch.ones(1), None, listening), daemon=True).start()
        stop = dist.broadcast(torch.ones(1), 0, stopping, async_op=True) if gang.rank else None
        gang.sum()
        time.sleep(seconds)
        dist.monitored_barrier()  # It puts rank 0's count ahead of the others'.
        print("survived", stop)
        time.sleep(1000 * (gang.rank == 0))
        gang.sum()

    options = ElasticTorch(nproc_per_node=3, max_restarts=1, timeouts=Timeouts(hang=HANG))
    job = jobs.start(side_threads, options, {"seconds": 2.5 * HANG}, helpers=[beat_for_ever])
    assert re.match(r"rank 1 on pod \S+ never arrived at all_reduce .* `hang` limit", job.error().message)
    assert job.logs().count("] survived") == 3
    (first,) = job.restarts()
    assert re.match(r"rank 0 on pod \S+ never arrived at all_reduce .*world group.* `hang` limit", first["summary"])


@needs_root
@pytest.mark.slow
@pytest.mark.exhaustive(except_for=["torch"])
def test_a_broadcast_over_a_slow_link_is_no_hang_and_a_heartbeats_bytes_hide_none(jobs, config):
    def slow_broadcast(seconds: float):
        gang = Gang()
        beat_for_ever(gang)
        shared("joined").touch()
        with slow_section("until the link is slow"):
            wait_for("throttled")
        began = time.monotonic()
        broadcast = (
            functools.partial(gang.library.broadcast_, name="weights") if gang.on_horovod else gang.library.broadcast
        )
        broadcast(gang.torch.ones(int(250_000 * seconds)), 0)
        gang.sum()
        print("survived", time.monotonic() - began > 0.9 * seconds, list(collectives.begun().values()))
        time.sleep(1000 * gang.rank)
        gang.sum()

    options = config(nnodes=2, max_restarts=0, timeouts=Timeouts(hang=HANG, collective=HANG))
    job = jobs.start(slow_broadcast, options, {"seconds": 3.0 * HANG}, helpers=[beat_for_ever])
    wait_until((jobs.shared / "joined").exists, 120, job.logs)
    job.pods()[0].throttle(1_000_000)
    (jobs.shared / "throttled").touch()
    assert re.match(r"rank 1 on pod \S+ (never arrived at|is holding up) all_?reduce", job.error().message)
    assert job.logs().count("] survived True [2]") == 2  # A save goes by these counts, so beats must not be in them.


def test_only_full_segments_count_and_only_while_no_other_thread_uses_the_group():
    traffic, others = Traffic(), _sockets()
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as sender:
        sender.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with server.accept()[0] as receiver:
            traffic.sockets = {inode: fd for inode, fd in _sockets().items() if inode not in others}

            def flows(size, times, operations=0):
                looks = []
                for _ in range(4):
                    traffic.operations += operations
                    for _ in range(times):
                        sender.sendall(bytes(size))
                        receiver.recv(size, socket.MSG_WAITALL)
                    looks.append(traffic.flows())
                return looks[2:]

            assert flows(100, 1000) == [False, False]
            assert flows(20_000, 1) == [True, True]
            assert flows(20_000, 1, operations=1) == [False, False]
            assert flows(0, 0) == [False, False]
            assert sender.getblocking() and receiver.getblocking()
    assert not traffic.flows()

"""The rank's watching, on a stand-in for ProcessGroupNCCL that counts and records in the order that torch does."""

import json
import math
import threading
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
from torch.distributed.distributed_c10d import Backend, BackendConfig

from flytekitplugins.multigpu import ElasticTorch
from flytekitplugins.multigpu.agent.ranks import Rank
from flytekitplugins.multigpu.hangs.agent.tracker import RankTracker
from flytekitplugins.multigpu.hangs.core.rank_messages import OUT_OF_THE_WAY, RankStatus
from flytekitplugins.multigpu.hangs.core.reports import Wait
from flytekitplugins.multigpu.hangs.rank.progress import Progress
from flytekitplugins.multigpu.hangs.rank.standstill import Standstill
from flytekitplugins.multigpu.hangs.rank.torch_hooks import TorchHooks
from flytekitplugins.multigpu.settings.platform import resolve
from flytekitplugins.multigpu.settings.timeouts import ResolvedTimeouts

COLLECTIVE = ResolvedTimeouts().collective


class Nccl:
    def __init__(self, uid, entries):
        self.uid, self.entries = uid, entries
        self.collectives = self.transfers = 0
        self.status = None
        self.options = SimpleNamespace(_timeout=timedelta(seconds=OUT_OF_THE_WAY))

    def _get_sequence_number_for_group(self):
        return self.collectives

    def _set_default_timeout(self, timeout):
        self.options._timeout = timeout

    def record(self, name, is_p2p):
        self.status = self.status or [-1, -1]
        numbers = {"collective_seq_id": self.collectives, "p2p_seq_id": self.transfers, "is_p2p": is_p2p}
        entry = {"pg_id": self.uid, "profiling_name": f"nccl:{name}", "retired": False, "state": "scheduled", **numbers}
        self.entries.append(entry)
        return entry

    def connect(self):
        self.collectives += 1
        return self.record("all_reduce", False)

    def collective(self):
        entry = self.connect()
        self.status[0] = self.collectives
        return entry

    def transfer(self, name):
        self.transfers += 1
        entry = self.record(name, True)
        self.status[0] = self.transfers
        return entry

    def end(self, *entries):
        for entry in entries:
            entry.update(retired=True, state="completed")
            self.status[1] = entry["p2p_seq_id" if entry["is_p2p"] else "collective_seq_id"]


class Watched:
    """Rank 2 of 4, which is in the world group and in a pair with rank 3."""

    def __init__(self, directory):
        class Work:
            def __init__(self, entry):
                self.entry = entry

            def wait(self):
                """Only the stream waits."""

            get_future = wait

        class ProcessGroup:
            _device_types = (torch.device("cuda"),)

            def __init__(self, backend):
                self.backend = backend

            def _get_backend(self, device):
                return self.backend

            def allreduce(self):
                return Work(self.backend.collective())

            def send(self, tensors, peer):
                return Work(self.backend.transfer(f"send 2->{peer}"))

            def recv(self, tensors, peer):
                return Work(self.backend.transfer(f"recv 2<-{peer}"))

            monitored_barrier = None

        self.entries, self.notices, self.entry_dumps, self.now = [], [], 0, 0.0
        self.backends = Nccl(3, self.entries), Nccl(7, self.entries)
        self.world, self.pair = map(ProcessGroup, self.backends)
        registry = SimpleNamespace(
            default_pg=self.world,
            pg_names={self.world: "0", self.pair: "2"},
            pg_backend_config=dict.fromkeys((self.world, self.pair), "cuda:nccl"),
            pg_group_ranks={self.world: {rank: rank for rank in range(4)}, self.pair: {2: 0, 3: 1}},
        )
        self.native = SimpleNamespace(ProcessGroup=ProcessGroup, Work=Work, _dump_nccl_trace_json=self.dump)
        self.native._dump_fr_trace_json = torch._C._distributed_c10d._dump_fr_trace_json
        assignment = SimpleNamespace(directory=directory, world_size=4, timeouts=ResolvedTimeouts(), report_only=False)
        self.progress = Progress(assignment, SimpleNamespace(send=self.notices.append))
        c10d = SimpleNamespace(_world=registry, BackendConfig=BackendConfig)
        self.hooks = TorchHooks(self.progress, c10d, self.native)
        self.hooks.calls.install()
        self.progress.sources.append(self.hooks)
        self.standstill = Standstill(self.progress, 10, 0.0)

    def dump(self, includeCollectives, onlyActive):
        self.entry_dumps += includeCollectives
        names = ("last_enqueued_collective", "last_completed_collective")
        statuses = {b.uid: dict(zip(names, map(str, b.status), strict=True)) for b in self.backends if b.status}
        return json.dumps({"pg_status": statuses, **({"entries": self.entries} if includeCollectives else {})}).encode()

    def look(self):
        self.now += 10
        return self.standstill.look(self.now)

    def waits(self):
        """Once it has come to rest."""
        for _ in range(4):
            standing = self.look()
            while self.progress.calls_that_may_block:
                self.progress.calls_that_may_block.pop()()
        return standing.waits


@pytest.fixture
def rank(tmp_path):
    yield (watched := Watched(tmp_path))
    assert [notice.text for notice in watched.notices if notice.text.startswith("Cannot")] == []


def collective(number, spins, group="world", members=""):
    return Wait("collective", "a NCCL operation", group, members, number, spins)


def test_the_counters_are_read_by_local_id_and_without_entries(rank):
    world, pair = rank.backends
    world.end(*[world.collective() for _ in range(9)])
    queued = [pair.collective() for _ in range(40)]
    pair.end(*queued[:30])
    assert rank.waits() == [collective(31, "gpu", "2", "2,3")]
    at_rest = rank.standstill.moves
    assert rank.look().entered == {"world": 9, "2": 40} and rank.standstill.moves == at_rest
    pair.end(queued[30])  # The GPU works off its queue while the CPU enqueues nothing.
    rank.look()
    assert rank.standstill.moves != at_rest
    assert rank.waits() == [collective(32, "gpu", "2", "2,3")] and rank.entry_dumps == 0


def test_a_rank_waits_while_nccl_makes_its_communicator(rank):
    rank.world.backend.collectives = 1
    assert rank.waits() == [collective(1, "cpu")]


@pytest.mark.parametrize("earlier", [0, 7])
def test_a_rank_waits_while_nccl_connects(rank, earlier, monkeypatch):
    monkeypatch.setattr("flytekitplugins.multigpu.system.thread_frames.place_of_main_work", lambda: ["in the call"])
    world = rank.world.backend
    world.end(*[world.collective() for _ in range(earlier)])
    world.connect()
    assert world.status == [earlier or -1] * 2
    assert rank.waits() == [collective(earlier + 1, "cpu")]


def test_a_rank_waits_while_nccl_connects_after_sends_have_overwritten_the_status(rank):
    rank.world.backend.end(*[rank.world.send([], 3).entry for _ in range(12)])
    rank.world.backend.connect()
    assert rank.waits() == [collective(1, "cpu")]


def test_collectives_that_a_cuda_graph_has_captured_are_no_wait(rank):
    class Graph:
        capture_begin = capture_end = lambda self: None

    rank.hooks._hook_captures("Graph", SimpleNamespace(Graph=Graph))
    world = rank.world.backend
    world.end(world.collective())
    pending = rank.pair.send([], 1).entry
    Graph().capture_begin()
    world.collectives += 5
    assert rank.waits() == [] and rank.entry_dumps == 0  # Entries ask for events, which would spoil the capture.
    Graph().capture_end()
    rank.pair.backend.end(pending)
    assert rank.waits() == []
    world.connect()
    assert rank.waits() == [collective(7, "cpu")]


def test_a_count_that_is_ahead_is_no_wait_once_the_thread_has_gone_on(rank, monkeypatch):
    places = iter(range(100))
    monkeypatch.setattr("flytekitplugins.multigpu.system.thread_frames.place_of_main_work", lambda: next(places))
    rank.world.backend.connect()
    assert rank.waits() == []


def test_transfers_that_end_out_of_order_leave_no_wait(rank):
    *earlier, eleventh, twelfth = [rank.world.send([], 1 + 2 * (n % 2)).entry for n in range(12)]
    rank.world.backend.end(*earlier, twelfth, eleventh)
    assert rank.world.backend.status == [12, 11]
    assert rank.waits() == [] and rank.entry_dumps == 1


def test_a_receive_that_hangs_while_a_later_send_ends_names_its_peer(rank):
    rank.pair.recv([], 1).wait()
    rank.pair.backend.end(rank.pair.send([], 1).entry)
    assert rank.pair.backend.status == [2, 2]
    assert [(wait.kind, wait.operation, wait.members) for wait in rank.waits()] == [("transfer", "recv", "3")]


def test_a_batch_ends_with_its_coalesced_entry(rank):
    world = rank.world.backend
    rank.world.send([], 3).wait()
    world.record("recv 2<-1", True)
    batch = world.record("coalesced", True)
    assert [(wait.operation, wait.members, wait.spins) for wait in rank.waits()] == [
        ("send", "3", "gpu"),
        ("recv", "1", "gpu"),
    ]
    world.end(batch)
    assert rank.waits() == []


def test_the_wait_outlasts_a_query_of_events_that_blocks_with_the_gil(rank, tmp_path):
    rank.world.recv([], 1).wait()
    waits = [rank.look() for _ in range(3)][-1].waits
    assert waits and rank.progress.calls_that_may_block and rank.entry_dumps == 0
    tracker = RankTracker(Rank(2, tmp_path), resolve(ElasticTorch().request(), {}), 0.0)
    for may_block in (True, False):
        tracker.heard(1.0, RankStatus(waits=tuple(waits), may_block=may_block))
        assert (tracker.state(400).condition, bool(tracker.state(400).waits)) == ("silent", may_block)


def test_a_receive_that_is_left_open_is_no_wait_until_somebody_asks_for_it(rank):
    stop = rank.pair.recv([], 1)
    rank.world.backend.end(rank.world.allreduce().entry)
    assert rank.waits() == []
    stop.wait()
    assert [wait.operation for wait in rank.waits()] == ["recv"]


def test_a_prefetch_does_not_hide_the_awaited_collective_before_it(rank):
    rank.world.allreduce().wait()
    prefetch = rank.world.allreduce()
    rank.pair.allreduce().wait()
    assert [wait.group for wait in rank.waits()] == ["world", "2"] and prefetch


def test_a_side_threads_operations_are_neither_moves_nor_waits(rank):
    beat, done, order = threading.Semaphore(0), threading.Semaphore(0), []

    def side():
        while beat.acquire() and order[-1]:
            order[-1]()
            done.release()

    def in_side_thread(call):
        order.append(call)
        beat.release()
        assert call is None or done.acquire(timeout=30)

    threading.Thread(target=side, daemon=True).start()
    rank.world.allreduce().wait()
    assert rank.waits() == [collective(1, "gpu")]
    moves = rank.standstill.moves
    for _ in range(3):
        in_side_thread(lambda: rank.pair.backend.end(rank.pair.allreduce().entry))
        assert rank.waits() == [collective(1, "gpu")]
    in_side_thread(lambda: rank.pair.recv([], 1).wait())
    assert rank.waits() == [collective(1, "gpu")]
    assert rank.standstill.moves == moves and rank.look().side_still == math.inf
    in_side_thread(None)


@pytest.mark.filterwarnings("ignore:Device capability")
@pytest.mark.parametrize(
    ("backend", "variable", "seconds"),
    [
        *((name, "", OUT_OF_THE_WAY) for name in ("gloo", "nccl", "cpu:gloo,cuda:nccl", "undefined")),
        *((name, "", COLLECTIVE) for name in ("ucc", "xccl", "cpu:gloo,cuda:ucc", "cpu:gloo,xpu:xccl", "ncclx")),
        ("undefined", "TORCH_NCCL_BLOCKING_WAIT=1", COLLECTIVE),
        ("gloo", "TORCH_NCCL_BLOCKING_WAIT=1", OUT_OF_THE_WAY),
        ("gloo", "TORCH_FR_BUFFER_SIZE=0", COLLECTIVE),
    ],
)
def test_torchs_timeout_is_lifted_only_for_backends_that_are_read(rank, monkeypatch, backend, variable, seconds):
    monkeypatch.setattr(torch._C, "_get_accelerator", lambda: torch.device("cuda"))
    if variable:
        monkeypatch.setenv(*variable.split("="))
    assert rank.hooks.timeouts.default(Backend(backend)).total_seconds() == seconds
    assert [notice.warning for notice in rank.notices] == [True] * (seconds == COLLECTIVE)


def test_the_debug_wrapper_is_looked_through(rank):
    world = rank.world.backend
    rank.world.backend = SimpleNamespace(wrapped_pg=world)
    world.collective()
    assert rank.waits() == [collective(1, "gpu")] and rank.notices == []


@pytest.mark.parametrize("fault", ["no uid", "the dump raises", "the dump has another shape", "nothing is recorded"])
def test_torchs_timeout_comes_back_for_a_group_that_cannot_be_read(rank, fault):
    world, pair = rank.backends
    pair.options._timeout = timedelta(hours=2)
    if fault == "no uid":
        del world.uid
    else:
        rank.waits()
        assert rank.notices == []
    if fault == "the dump raises":
        rank.native._dump_nccl_trace_json = lambda **options: 1 / 0
    if fault == "the dump has another shape":
        rank.native._dump_nccl_trace_json = lambda **options: b'{"pg_status": {"3": {"enqueued": "1"}}}'
    if fault == "nothing is recorded":
        world.collectives = 3
    assert rank.waits() == []
    assert (world.options._timeout.total_seconds(), pair.options._timeout) == (COLLECTIVE, timedelta(hours=2))
    (notice,) = rank.notices
    assert notice.warning and "1800 s" in notice.text

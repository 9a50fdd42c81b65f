"""Local runs see the caller's patches and debugger, and give it their exceptions."""

import dataclasses
import os
import subprocess
import sys
import threading
from types import SimpleNamespace
from unittest import mock

import flytekit
import pytest

from flytekitplugins.multigpu import ElasticTorch, Guarded, JobFailed, Timeouts
from flytekitplugins.multigpu.protocol.failure import Failure
from flytekitplugins.multigpu.protocol.rank_messages import EXCEPTIONS_VARIABLE
from flytekitplugins.multigpu.rank import local_exception
from toolkit import Gang

service = SimpleNamespace(charge=lambda: "for real")


def test_a_guarded_task_records_its_calls_in_the_callers_mock():
    @flytekit.task(task_config=Guarded())
    def pay() -> str:
        return service.charge()

    with mock.patch.object(service, "charge", return_value="mocked") as charge:
        assert pay() == "mocked"
    charge.assert_called_once()


def test_a_guarded_task_sees_any_other_patch_and_keeps_its_limits(monkeypatch):
    never = threading.Event()
    monkeypatch.setattr(service, "charge", lambda: never.wait())  # the patch waits

    @flytekit.task(task_config=Guarded(timeouts=Timeouts(idle=6)))
    def pay() -> str:
        return service.charge()

    with pytest.raises(JobFailed, match="# the patch waits") as raised:
        pay()
    assert raised.value.code == "RankHung"


@pytest.mark.slow
def test_forked_ranks_see_a_mock_share_a_directory_and_leave_the_callers_files(tmp_path):
    import tempfile

    import torch

    torch.ones(500, 500).matmul(torch.ones(500, 500)).exp()  # Starts OpenMP's threads, which a fork loses.

    @flytekit.task(task_config=ElasticTorch(nproc_per_node=2, start_method="fork"))
    def pay() -> list[str]:
        gang, directory = Gang(), flytekit.current_context().working_directory
        torch.ones(500, 500).matmul(torch.ones(500, 500)).exp()
        open(f"{directory}/{service.charge()} by {gang.rank}", "w").close()
        gang.sum()
        return sorted(name for name in os.listdir(directory) if " by " in name)

    with tempfile.TemporaryDirectory() as callers, mock.patch.object(service, "charge", return_value="mocked"):
        assert pay() == ["mocked by 0", "mocked by 1"]
        assert os.path.isdir(callers)


DEBUGGED = """
import flytekit, torch.distributed as dist
from flytekitplugins.multigpu import ElasticTorch, Timeouts

@flytekit.task(task_config=ElasticTorch(nproc_per_node=2, max_restarts=0, timeouts=Timeouts(hang=2)))
def train() -> int:
    dist.init_process_group("gloo")
    answer = [0]
    if dist.get_rank() == 0:
        breakpoint()
    dist.barrier()
    dist.breakpoint(rank=1)
    return answer[0]

print("result", train())
"""


@pytest.mark.slow
def test_breakpoints_give_a_prompt_and_stop_the_limits(tmp_path):
    (tmp_path / "script.py").write_text(DEBUGGED)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "script.py"], cwd=tmp_path, bufsize=0, **pipes) as script:

        def answer(rank, command):
            output = b""
            while not output.endswith(f"[rank {rank}] (Pdb) ".encode()):
                more = script.stdout.read(4096)
                assert more, output
                output += more
            script.stdin.write(command)

        try:
            answer(0, b"answer[0] = __import__('time').sleep(6) or 42\n")
            answer(0, b"continue\n")
            answer(1, b"continue\n")
            assert script.stdout.read().endswith(b"result 42\n")
        finally:
            script.kill()


class TwoArguments(Exception):
    def __init__(self, status, body):
        super().__init__(f"{status}: {body}")
        self.status, self.connection = status, threading.Lock()


class NoFile(FileNotFoundError):
    def __init__(self, *, name):
        super().__init__(2, "no such shard", name)


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    status: int


def leave(round, rank, error=None):
    assignment = SimpleNamespace(round=round, rank=rank)
    local_exception.forget_earlier(assignment)
    local_exception.leave(assignment, error, Failure("USER:Error", "any words"))


@pytest.mark.parametrize("error", [TwoArguments(503, "busy"), NoFile(name="shard"), Frozen(503)], ids=repr)
def test_an_exception_arrives_as_itself_whatever_its_init_takes(tmp_path, monkeypatch, error):
    monkeypatch.setenv(EXCEPTIONS_VARIABLE, str(tmp_path))
    leave(0, 1, error)
    arrived = local_exception.take(tmp_path, Failure("USER:Error", "other words", rank=1))
    assert (type(arrived).__name__, str(arrived)) == (type(error).__name__, str(error))
    assert getattr(arrived, "status", None) == getattr(error, "status", None)


def test_only_the_exception_behind_the_verdict_is_raised(tmp_path, monkeypatch):
    monkeypatch.setenv(EXCEPTIONS_VARIABLE, str(tmp_path))
    leave(9, 0, ValueError("of an earlier round"))
    leave(10, 0)
    leave(10, 1, ValueError("of the last round"))
    assert local_exception.take(tmp_path, Failure("USER:Error", "", rank=0)) is None
    assert local_exception.take(tmp_path, Failure("RankHung", "", rank=1)) is None
    assert str(local_exception.take(tmp_path, Failure("USER:Error", "", rank=1))) == "of the last round"

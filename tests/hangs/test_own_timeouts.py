"""A timeout in the task's code is the author's word. One that a library passes on unasked is not."""

import sys
import time
import types
from datetime import timedelta

import pytest

from flytekitplugins.multigpu import ElasticTorch
from flytekitplugins.multigpu.hangs.rank import library_timeouts
from toolkit import Gang


@pytest.mark.slow
def test_it_beats_the_platforms_hang_for_its_group_or_call_alone(jobs):
    def back_off(seconds: float):
        gang = Gang()
        dist, hours = gang.library, timedelta(hours=2)
        made_with, changed = dist.new_group(timeout=hours), dist.new_group()
        dist.distributed_c10d._set_pg_timeout(hours, changed)
        waits = [
            lambda: dist.barrier(made_with),
            lambda: dist.barrier(changed),
            lambda: dist.monitored_barrier(timeout=hours),
            lambda: dist.barrier(async_op=True).wait(hours),
        ]
        for wait in waits:
            time.sleep(seconds * gang.rank)
            wait()
        print("survived")
        time.sleep(1000 * gang.rank)
        dist.barrier()

    options = ElasticTorch(nproc_per_node=2, max_restarts=0)
    job = jobs.start(back_off, options, {"seconds": 4.0}, env={"FLYTE_MULTIGPU_TIMEOUT_HANG": "1.5"})
    summary = job.error().message.splitlines()[0]
    assert summary.startswith("rank 1 on pod") and "`hang` limit is 1.5 s" in summary
    assert job.logs().count("] survived") == 2


def passed_on_by(module, timeout, question=library_timeouts.is_unasked):
    return eval("question(timeout)", {"__name__": module, "question": question, "timeout": timeout})


@pytest.mark.parametrize("minutes", [10, 30])
def test_deepspeeds_default_is_unasked_in_any_release_unless_its_variable_is_set(monkeypatch, minutes):
    constants = types.SimpleNamespace(default_pg_timeout=timedelta(minutes=minutes))
    monkeypatch.setitem(sys.modules, "deepspeed.constants", constants)
    assert passed_on_by("deepspeed.comm.torch", constants.default_pg_timeout)
    assert not passed_on_by("deepspeed.comm.torch", timedelta(minutes=minutes))
    monkeypatch.setenv("DEEPSPEED_TIMEOUT", str(minutes))
    assert not passed_on_by("deepspeed.comm.torch", constants.default_pg_timeout)


@pytest.mark.parametrize(
    ("module", "seconds"),
    [("composer.utils.dist", 300), ("megatron.core.parallel_state", 1800), ("torchtitan.distributed.utils", 300)],
)
def test_other_libraries_defaults_go_by_value(module, seconds):
    assert passed_on_by(module, timedelta(seconds=seconds))
    assert not passed_on_by(module, timedelta(seconds=2 * seconds))
    assert not passed_on_by("train", timedelta(seconds=seconds))


def test_lightnings_endless_barrier_is_not_the_authors():
    question, endless = library_timeouts.is_lightnings_endless_barrier, timedelta(days=10000)
    assert passed_on_by("lightning.fabric.utilities.distributed", endless, question)
    assert not passed_on_by("train", endless, question)

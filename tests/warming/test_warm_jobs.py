"""Restarts that find the task's libraries loaded."""

import json
import os
import signal
import sys
import time

import psutil
import pytest

from devcluster.waiting import wait_until
from flytekitplugins.multigpu import ElasticTorch, SafeHorovod, run_script
from toolkit import Gang, count_run, own_rank, shared, wait_for

LOADED = "Loaded ahead of a restart"


def install(jobs, **libraries):
    """Returns the variables with which pods find them."""
    (folder := jobs.shared / "site-packages").mkdir()
    for name, source in libraries.items():
        (folder / f"{name}.py").write_text(source)
    return {"PYTHONPATH": str(folder)}


def crash_when_told(round):
    wait_for(f"crash {round}")
    if own_rank() == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(1000)


def use_libraries():
    round = count_run()
    names = ["plain", "by_rank", "homed", "moody", "fatal", "mine"]
    found = {"loaded": [name for name in names if name in sys.modules], "early": os.getenv("OF_PLAIN")}
    os.environ["LIB_HOME"] = f"round {round}"
    if round >= 2:
        os.environ["MOOD"] = "new"
    found["values"] = [__import__(name).VALUE for name in names]
    found["late"] = os.getenv("OF_PLAIN")
    shared(f"found {round} {own_rank()}").write_text(json.dumps(found))
    Gang().sum()
    if round < 2:
        crash_when_told(round)


@pytest.mark.slow
@pytest.mark.parametrize("config", [ElasticTorch, pytest.param(SafeHorovod, marks=pytest.mark.exhaustive)])
def test_a_restart_finds_what_is_safe_to_load_and_sees_what_a_fresh_rank_would(jobs, config):
    rank = "os.getenv('RANK') or os.getenv('HOROVOD_RANK')"
    env = install(
        jobs,
        plain="import os\nVALUE = os.environ['OF_PLAIN'] = 'set'",
        by_rank=f"import os\nVALUE = {rank}",
        homed="import os\nVALUE = os.getenv('LIB_HOME')",
        moody="import os\nVALUE = os.getenv('MOOD')",
        fatal=f"import os\nVALUE = 1 if {rank} else os._exit(1)",
    )
    options = config(nproc_per_node=2, max_restarts=2)
    job = jobs.start(use_libraries, options, env=env, helpers=[crash_when_told], files={"mine.py": "VALUE = 0"})
    job.wait_for_log(LOADED)
    for round in (0, 1):
        (jobs.shared / f"crash {round}").touch()
    job.result()

    def found(round, rank):
        return json.loads((jobs.shared / f"found {round} {rank}").read_text())

    for rank in (0, 1):
        values = ["set", str(rank), "round 1", None, 1, 0]
        assert found(1, rank) == {"loaded": ["plain", "moody"], "early": None, "values": values, "late": "set"}
        (last,) = [int(path.name.split()[1]) for path in jobs.shared.glob(f"found [2-9] {rank}")]
        assert found(last, rank)["values"][3] == "new"
    assert [cause["code"] for cause in job.restarts()] == ["RankCrashed", "RankCrashed", "StaleImport"]
    for reason in ("by_rank reads", "homed reads LIB_HOME, which the task's code sets first", "fatal ends its process"):
        assert job.logs().count(reason) == 1
    job.assert_nothing_left()


def import_and_wait() -> str:
    was_loaded = "plain" in sys.modules
    __import__("plain")
    print("under way")
    wait_for("done")
    return Gang().gather_json(was_loaded)


@pytest.mark.slow
def test_a_spare_is_warm_when_it_joins_under_a_new_lead(jobs):
    env = install(jobs, plain="LAST = list({str(number) for number in range(1000)})[0]")  # Not the same in two pods.
    job = jobs.start(import_and_wait, ElasticTorch(nnodes=2, spares=1), env=env)
    job.wait_for_log(LOADED, 3)
    job.pod("worker-0").evict(replace=False)
    job.wait_for_log("under way", 4)
    (jobs.shared / "done").touch()
    assert json.loads(job.result()) == [True, True]


@pytest.mark.slow
def test_a_restart_does_not_wait_for_the_loading_and_many_leave_one_warm_server(jobs):
    def restart_often() -> int:
        round = count_run()
        __import__("sluggish")
        if round == 1:
            shared("restarted").touch()
        if round >= 2:
            __import__(f"extra{round}")
        if round < 5:
            crash_when_told(round)
        return [child.name() for child in psutil.Process().parent().children()].count("warm-server")

    slow = """
import os, psutil, time
if psutil.Process().name() == "warm-server":
    open(os.environ["TEST_SHARED"] + "/loading", "w").close()
    while not os.path.exists(os.environ["TEST_SHARED"] + "/restarted"):
        time.sleep(0.05)
"""
    env = install(jobs, sluggish=slow, **{f"extra{round}": "" for round in range(2, 6)})
    job = jobs.start(restart_often, ElasticTorch(nproc_per_node=1, max_restarts=5), env=env, helpers=[crash_when_told])
    wait_until(lambda: (jobs.shared / "loading").exists() or None, 120, job.logs)
    for round, name in enumerate([None, "sluggish", "extra2", "extra3", "extra4"]):
        if name:
            job.wait_for_log(name)
        (jobs.shared / f"crash {round}").touch()
    assert job.result() == 1


@pytest.mark.slow
def test_a_restart_takes_the_forks_that_wait_and_does_without_one_that_was_killed(jobs):
    def restart_once() -> str:
        __import__("plain")
        if count_run() == 0:
            wait_for("look")
            if own_rank() == 0:
                while len(forks := [p for p in psutil.Process().parent().children() if p.name() == "waiting"]) < 5:
                    time.sleep(0.05)
                killed, *others = sorted(forks, key=lambda each: each.create_time())  # The ranks' come first.
                killed.kill()
                killed.wait()
                shared("waiting").write_text(json.dumps([each.pid for each in others]))
            crash_when_told(0)
        has_waited = os.getpid() in json.loads(shared("waiting").read_text())
        return Gang().gather_json(
            [has_waited, os.environ["RANK"], psutil.Process().name(), os.getsid(0) == os.getpid()]
        )

    options = ElasticTorch(nproc_per_node=3, max_restarts=1)
    job = jobs.start(restart_once, options, env=install(jobs, plain=""), helpers=[crash_when_told])
    job.wait_for_log(LOADED)
    for name in ("look", "crash 0"):
        (jobs.shared / name).touch()
    assert json.loads(job.result()) == [[rank < 2, str(rank), f"rank-{rank}", True] for rank in range(3)]
    assert len(job.restarts()) == 1
    job.assert_nothing_left()


SCRIPT = """
import hashlib, json, os, random, sys
found = {"loaded": [name for name in ("torch._dynamo", "transformers.trainer") if name in sys.modules]}
os.environ["TOKENIZERS_PARALLELISM"] = "false"
import numpy, torch
from transformers import AutoModelForCausalLM, GPT2Config, Trainer, TrainingArguments, set_seed
from torch._inductor.runtime.cache_dir_utils import cache_dir
from toolkit import count_run, own_rank, shared
found["unseeded"] = [random.random(), numpy.random.rand(), torch.rand(1).item()]
set_seed(0)
config = GPT2Config(vocab_size=64, n_positions=8, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
arguments = TrainingArguments("out", max_steps=4, save_strategy="no", use_cpu=True, ddp_backend="gloo")
data = [{"input_ids": row, "labels": row} for row in torch.randint(64, (64, 8))]
trainer = Trainer(AutoModelForCausalLM.from_config(config), arguments, train_dataset=data)
trainer.train()
weights = torch.cat([each.detach().flatten() for each in trainer.model.parameters()])
found |= {"weights": hashlib.sha256(weights.numpy().tobytes()).hexdigest(), "variables": dict(os.environ)}
with open(os.path.join(cache_dir(), f"kernel-{own_rank()}"), "a") as file:
    found["cached"] = file.tell()
    file.write(".")
found["hooked"] = [
    hasattr(torch.distributed.distributed_c10d._rank_not_in_group, "__wrapped__"),
    hasattr(sys.modules["accelerate.utils.dataclasses"].InitProcessGroupKwargs.to_kwargs, "__wrapped__"),
]
shared(f"{os.environ['JOB']} {count_run(os.environ['JOB'])} {own_rank()}").write_text(json.dumps(found))
"""


@pytest.mark.slow
def test_a_warm_trainer_has_the_weights_and_the_variables_of_a_spawned_one(jobs):
    def train():
        run_script("train.py")
        if os.environ["JOB"] == "forkserver" and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            crash_when_told(0)

    def start(method):
        options = ElasticTorch(nproc_per_node=2, max_restarts=1, start_method=method)
        return jobs.start(train, options, env={"JOB": method}, helpers=[crash_when_told], files={"train.py": SCRIPT})

    job = start("forkserver")
    start("spawn").result()
    wait_until(lambda: (jobs.shared / "forkserver 0 0").exists() or None, 120, job.logs)
    job.wait_for_log(LOADED)
    (jobs.shared / "crash 0").touch()
    job.result()
    names = ("spawn 0 1", "forkserver 0 1", "forkserver 1 1", "forkserver 1 0")
    spawned, first, warm, other = (json.loads((jobs.shared / name).read_text()) for name in names)
    assert [each["loaded"] for each in (spawned, first)] == [[], ["torch._dynamo"]]
    assert warm["loaded"] == ["torch._dynamo", "transformers.trainer"]
    assert spawned["weights"] == first["weights"] == warm["weights"]
    assert spawned["hooked"] == first["hooked"] == warm["hooked"] == [True, True]
    assert (first["cached"], warm["cached"]) == (0, 1)
    assert not set(warm["unseeded"]) & set(other["unseeded"])
    assert spawned["variables"].keys() == warm["variables"].keys()
    differing = {name for name, _ in first["variables"].items() ^ warm["variables"].items()}
    of_round = {"MASTER_PORT", "TORCHELASTIC_ERROR_FILE", "TORCHELASTIC_RESTART_COUNT"}
    assert {name for name in differing if "FLYTE_MULTIGPU" not in name} <= of_round


def test_a_rank_that_has_dynamo_loaded_keeps_the_world_group_as_a_fresh_one_does(jobs):
    def destroy() -> bool:
        import weakref

        import torch

        torch.distributed.init_process_group("gloo")
        assert "torch._dynamo" in sys.modules
        torch.optim.SGD(torch.nn.Linear(1, 1).parameters())
        group = weakref.ref(torch.distributed.group.WORLD)
        torch.distributed.destroy_process_group()
        return group() is not None

    assert jobs.start(destroy, ElasticTorch()).result()

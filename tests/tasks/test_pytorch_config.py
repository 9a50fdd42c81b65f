"""`PyTorch` and `Master`, against kfpytorch's classes."""

import dataclasses
import json
import os
import subprocess
import sys

import pytest
from flytekit import Resources, task
from google.protobuf.json_format import MessageToDict

from flytekitplugins import kfpytorch
from flytekitplugins.multigpu import Master, PyTorch, RestartPolicy, RunPolicy, Worker
from flytekitplugins.multigpu.explain.explanation import explain
from harness import needs_root
from registration import serialize


def train() -> None:
    pass


def custom(config, **options):
    return MessageToDict(serialize(task(task_config=config, **options)(train)).custom)


@pytest.mark.parametrize(("ours", "stock"), [(PyTorch, kfpytorch.PyTorch), (Master, kfpytorch.Master)])
def test_the_fields_are_the_stock_ones_in_their_order(ours, stock):
    names = [field.name for field in dataclasses.fields(stock)]
    assert [field.name for field in dataclasses.fields(ours) if not field.kw_only] == names


@pytest.mark.parametrize("classes", [sys.modules[__name__], kfpytorch], ids=["ours", "stock"])
def test_fields_reach_every_pod(classes):
    fields = {"image": "example/other:1", "limits": Resources(gpu="1"), "restart_policy": classes.RestartPolicy.NEVER}
    policy = classes.RunPolicy(active_deadline_seconds=60)
    job = custom(PyTorch(classes.Master(**fields), classes.Worker(replicas=2, **fields), policy))
    assert job["workerReplicas"]["common"] == {  # NEVER is protobuf's default, and so is left out.
        "replicas": 3,
        "image": "example/other:1",
        "resources": {"limits": [{"name": "GPU", "value": "1"}]},
    }
    assert (job["elasticConfig"]["minReplicas"], job["runPolicy"]["activeDeadlineSeconds"]) == (3, 60)


def test_what_one_role_leaves_open():
    gpu = Resources(gpu="1")
    for options in ({}, {"limits": gpu}):
        pods = custom(PyTorch(worker=Worker(replicas=1, limits=gpu)), **options)["workerReplicas"]["common"]
        assert (pods["resources"]["limits"][0]["value"], pods["restartPolicy"]) == ("1", "RESTART_POLICY_ON_FAILURE")
    alone = custom(PyTorch(Master(image="a:1"), num_workers=0))["workerReplicas"]["common"]
    assert (alone["replicas"], alone["image"]) == (1, "a:1")


ONE = {"num_workers": 1}
REFUSED = {
    "Say how many workers": lambda: PyTorch(),
    "say the same thing": lambda: PyTorch(worker=Worker(replicas=1), **ONE),
    "whole number": lambda: PyTorch(num_workers=-1),
    "must be a Master": lambda: PyTorch(Worker(replicas=1)),
    "would replace the agent": lambda: PyTorch(worker=Worker(command=["sleep"]), **ONE),
    "would never end": lambda: PyTorch(kfpytorch.Master(restart_policy=kfpytorch.RestartPolicy.ALWAYS), **ONE),
    "must be a RestartPolicy": lambda: PyTorch(Master(restart_policy="Never"), **ONE),
    "restart_policy differ": lambda: PyTorch(
        Master(restart_policy=RestartPolicy.NEVER), Worker(restart_policy=RestartPolicy.FAILURE), **ONE
    ),
    "differ in image": lambda: custom(PyTorch(worker=Worker(image="a:1"), **ONE)),
    "differ in requests": lambda: custom(
        PyTorch(Master(limits=Resources(mem="9Gi")), **ONE), limits=Resources(gpu="1")
    ),
    "cannot be 0": lambda: PyTorch(run_policy=RunPolicy(backoff_limit=0), **ONE),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_refusals(reason):
    with pytest.raises(ValueError, match=reason):
        REFUSED[reason]()


@needs_root
@pytest.mark.slow
def test_a_rank_in_each_pod_and_a_torchrun_of_its_own(jobs):
    def train() -> str:
        import torch.distributed as dist

        dist.init_process_group("gloo")
        names = ("RANK", "WORLD_SIZE", "PET_NODE_RANK", "PET_NNODES", "PET_NPROC_PER_NODE", "PET_RDZV_ENDPOINT")
        inner = "import torch.distributed as d; d.init_process_group('gloo'); print(d.get_rank(), d.get_world_size())"
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=1", "--no-python"]
        own = subprocess.check_output([*torchrun, sys.executable, "-c", inner], text=True).splitlines()[-1]
        dist.all_gather_object(seen := [None, None], [*map(os.environ.get, names), own])
        return json.dumps(seen)

    seen = json.loads(jobs.start(train, PyTorch(worker=Worker(replicas=1))).result())
    assert seen == [[rank, "2", rank, "2", "auto", None, f"{rank} 2"] for rank in "01"]


def test_explain_names_no_field_that_it_lacks():
    entity = task(task_config=PyTorch(num_workers=1), limits=Resources(gpu="4"))(train)
    assert "Each pod has one rank and 4 GPUs" in " ".join(explain(entity, {}, None).warnings)

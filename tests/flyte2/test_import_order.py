"""The configs reach whichever SDK the program imports, whenever it does, and load no other."""

import subprocess
import sys

import pytest
from flytekit import task

from flytekitplugins.multigpu import ElasticTorch, SafeHorovod

CONFIGS = "from flytekitplugins.multigpu import ElasticTorch, Guarded, RunPolicy, SafeHorovod, JobFailed"
ON_FLYTE_1 = """
def work() -> None: ...
assert all(flytekit.task(task_config=kind())(work).job for kind in (ElasticTorch, SafeHorovod, Guarded))
from flytekitplugins.multigpu import *
"""
ON_FLYTE_2 = """
def work() -> None: ...
for kind in (ElasticTorch, SafeHorovod, Guarded):
    assert flyte.TaskEnvironment("e", plugin_config=kind()).task(work).job
"""


@pytest.mark.parametrize(
    ("program", "absent"),
    [
        ([CONFIGS, "import flytekitplugins.kfpytorch, flytekit", ON_FLYTE_1], {"flyte", "flyteidl2"}),
        ([CONFIGS, "import flyte", ON_FLYTE_2], {"flytekit", "flyteidl"}),
        (["import flyte", CONFIGS, "import flytekit", ON_FLYTE_2, ON_FLYTE_1], set()),
        (["import flyte as own", CONFIGS, "import flytekit", ON_FLYTE_1], {"flyteidl2"}),
    ],
    ids=["flytekit last", "flyte last", "both", "a module of the user's called flyte"],
)
def test_any_order(program, absent, tmp_path):
    if "own" in program[0]:
        (tmp_path / "flyte.py").touch()
    (tmp_path / "main.py").write_text("\n".join([*program, "import sys", f"assert not {absent} & set(sys.modules)"]))
    subprocess.run([sys.executable, tmp_path / "main.py"], check=True)


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (ElasticTorch(scheduler="jobset"), "needs Flyte 2"),
        (SafeHorovod(nnodes=2, scheduler="jobset"), "needs Flyte 2"),
        (ElasticTorch(nccl_enable_monitoring=True), "set TORCH_NCCL_ENABLE_MONITORING in `environment`"),
    ],
)
def test_flyte_1_refuses_what_needs_flyte_2(config, reason):
    with pytest.raises(ValueError, match=reason):
        task(task_config=config)(lambda: None)

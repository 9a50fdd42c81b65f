"""Variables that the task's code sets for torch and NumPy to read on import."""

import json
import os
import subprocess
import sys

import psutil
import pytest

from devcluster.waiting import wait_until
from flytekitplugins.multigpu import ElasticTorch
from flytekitplugins.multigpu.early_variables.core import names
from flytekitplugins.multigpu.early_variables.core.scan import UNSEEN_SCRIPT, Findings, scan
from toolkit import Gang, shared

OMP = "OMP_NUM_THREADS"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("os.environ['OMP_NUM_THREADS'] = os.environ['HF_HOME'] = '2'", Findings({OMP: "2"})),
        ("os.environ.update({'OMP_NUM_THREADS': '2'})", Findings({OMP: "2"})),
        ("os.environ.setdefault('OMP_NUM_THREADS', '2')", Findings({OMP: "2"}, defaulted={OMP})),
        ("os.environ.setdefault('TORCH_LOGS', 'all')", Findings()),
        ("from . import literal", Findings({OMP: "3"})),
        ("import app.literal\nos.environ['OMP_NUM_THREADS'] = '2'", Findings(computed={OMP})),
        ("if cond:\n  import app.literal", Findings(computed={OMP})),
        ("os.environ['OMP_NUM_THREADS'] = str(n)", Findings(computed={OMP})),
        ("from .helper import set_up\nset_up()", Findings(computed={OMP})),
        ("from .helper import set_up", Findings()),
        ("if __name__ == '__main__':\n  os.environ['OMP_NUM_THREADS'] = '2'", Findings()),
        ("n = os.environ['OMP_NUM_THREADS']\nos.environ['NCCL_DEBUG'] = os.environ['TORCH_HOME'] = n", Findings()),
        ("def train():\n  os.environ['OMP_NUM_THREADS'] = '2'\n  import torch", Findings(in_function={OMP})),
        ("not Python", Findings()),
        ("def (", Findings()),
    ],
)
def test_what_the_source_tells(tmp_path, source, expected):
    (tmp_path / "app").mkdir()
    (tmp_path / "app" / "main.py").write_text(source)
    (tmp_path / "app" / "literal.py").write_text("environ['OMP_NUM_THREADS'] = '3'")
    (tmp_path / "app" / "helper.py").write_text("def set_up():\n  os.environ.update(OMP_NUM_THREADS='4')")
    assert scan("app.main", "train", [tmp_path], {"TORCH_LOGS": "the pod's"}) == expected


@pytest.mark.slow
def test_the_names_cover_what_the_installed_libraries_look_up():
    program = """
import os, sys
read, look_up = set(), type(os.environ).__getitem__
def record(environ, name):
    frame = sys._getframe(1)
    while frame.f_globals["__name__"] in ("os", "collections.abc", "_collections_abc"):
        frame = frame.f_back
    if frame.f_globals["__name__"].partition(".")[0] in ("torch", "numpy") and name not in inherited:
        read.add(name)
    return look_up(environ, name)
inherited = set(os.environ)
type(os.environ).__getitem__ = record
import numpy, torch.distributed
print(*read)
"""
    read = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "TORCH_LOGS" in read
    assert {name for name in read if not names.is_early(name)} <= {"LD_PRELOAD", "OPENBLAS_MAIN_FREE"}


def observe() -> str:
    import time

    import torch

    if shared("restart").exists() and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        Gang().sum()
        shared(f"round 0 of rank {os.environ['RANK']}").write_text(str(torch.backends.cuda.matmul.allow_tf32))
        while shared("restart").exists():
            time.sleep(0.05)
        os._exit(1)
    is_fork = psutil.Process().cmdline()[-1] == "fork-server"
    return Gang().gather_json([torch.backends.cuda.matmul.allow_tf32, is_fork])


def start(jobs, setting, ranks):
    module = f"""
import os
if "RANK" in os.environ:
    print("a side effect")
{setting}
import torch
"""
    variable = 'os.environ["TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"]'
    environment = dict(os.environ)
    try:
        files = {(name := f"settings_{jobs.shared.parent.name}") + ".py": module.replace("VARIABLE", variable)}
        return jobs.start(observe, ElasticTorch(nproc_per_node=ranks), preamble=f"import {name}", files=files)
    finally:  # Defining the task has imported its module here.
        os.environ.clear()
        os.environ.update(environment)


def test_a_literal_takes_effect_in_forked_ranks_and_nothing_runs_twice(jobs):
    job = start(jobs, 'VARIABLE = "1"', ranks=2)
    assert json.loads(job.result()) == [[True, True]] * 2
    assert job.logs().count("a side effect") == 2


@pytest.mark.slow
def test_a_variable_that_no_scan_can_find_takes_effect_and_a_restart_forks_again(jobs):
    (jobs.shared / "restart").touch()
    job = start(jobs, 'os.environ["torch_allow_tf32_cublas_override".upper()] = "1"', ranks=1)
    job.wait_for_log("Ranks can be forked from now on")
    wait_until(lambda: (jobs.shared / "round 0 of rank 0").exists() or None, 120, job.logs)
    (jobs.shared / "restart").unlink()
    assert json.loads(job.result()) == [[True, True]]
    assert (jobs.shared / "round 0 of rank 0").read_text() == "True"
    assert job.logs().count("Starting afresh") == 1


SETS = "os.environ['OMP_NUM_THREADS'] = '2'\n"
FROM_SCRIPT = Findings({OMP: "2"}, of_script={OMP: "2"})


@pytest.mark.parametrize(
    ("body", "script", "expected"),
    [
        ("run_script('tools/go.py', 1)", SETS + "import torch", FROM_SCRIPT),
        ("run_script(HERE / 'tools' / 'go.py')", f"if __name__ == '__main__':\n  {SETS}", FROM_SCRIPT),
        ("through_helper()", "import sibling", FROM_SCRIPT),
        ("run_module('app.tools.go')", "from . import sibling", FROM_SCRIPT),
        ("run_script('tools/go.py')", "import torch\n" + SETS, Findings()),
        ("run_script('tools/go.py')", "os.environ['OMP_NUM_THREADS'] = n", Findings(in_function={OMP})),
        ("run_script('tools/go.py')", "os.environ.setdefault('OMP_NUM_THREADS', '2')", Findings(in_function={OMP})),
        ("run_script('tools/go.py'); run_script('tools/sibling.py')", "", Findings(in_function={OMP})),
        (SETS.strip() + "; run_script('tools/go.py')", "", Findings(in_function={OMP})),
        ("run_script(name)", "", Findings(in_function={UNSEEN_SCRIPT})),
        ("run_script('tools/go.py' if name else other)", "", Findings(in_function={UNSEEN_SCRIPT})),
        ("run_module('json.tool')", "", Findings()),
    ],
)
def test_what_the_source_tells_of_a_script(tmp_path, body, script, expected):
    (tmp_path / "app" / "tools").mkdir(parents=True)
    helper = "HERE = Path(__file__).parent\ndef through_helper():\n  run_script('app/tools/go.py')\n"
    (tmp_path / "app" / "main.py").write_text(f"{helper}def train(name):\n  {body}")
    (tmp_path / "app" / "tools" / "go.py").write_text(script)
    (tmp_path / "app" / "tools" / "sibling.py").write_text(SETS)
    assert scan("app.main", "train", [tmp_path], {}) == expected

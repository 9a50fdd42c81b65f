"""No rank is forked from a process in which the CUDA driver has started."""

import os
import subprocess
import sys

import pytest

from flytekitplugins.multigpu import ElasticTorch
from flytekitplugins.multigpu.system import cuda_state

DRIVER = """
static int started;
int cuInit(unsigned flags) { started = 1; return 0; }
int cuDeviceGetCount(int *count) { *count = 1; return started ? 0 : 3; /* CUDA_ERROR_NOT_INITIALIZED */ }
"""
# As torch does once `is_available()` has asked the driver: the flag is set in each fork, and never in the parent.
SPOILS_FORKS = """
import os, torch
parent = os.getpid()
torch.cuda._is_in_bad_fork = lambda: os.getpid() != parent
"""
PRELOAD = "from flytekitplugins.multigpu.system.fork_server import _preload\n"


def run(script, directory):
    environ = {**os.environ, "PYTHONPATH": str(directory)}
    return subprocess.run(
        [sys.executable, "-c", script], env=environ, capture_output=True, text=True, check=True
    ).stdout


@pytest.mark.slow
def test_an_import_that_makes_torch_refuse_forks_is_noticed(tmp_path):
    (tmp_path / "plugin.py").write_text(SPOILS_FORKS)
    script = PRELOAD + "print([_preload((name,)).unsafe for name in ('torch', 'plugin')])"
    assert run(script, tmp_path) == "['', 'an import initialised CUDA']\n"


def test_a_driver_that_any_library_has_started_is_noticed_and_one_that_is_only_loaded_is_not(tmp_path, shared_library):
    driver = shared_library(cuda_state.DRIVER, DRIVER)
    (tmp_path / "loads.py").write_text(f"import ctypes\ndriver = ctypes.CDLL({driver!r})")
    (tmp_path / "starts.py").write_text("import loads\nloads.driver.cuInit(0)")
    script = PRELOAD + "print([_preload((name,)).unsafe for name in ('json', 'loads', 'starts')])"
    assert run(script, tmp_path) == "['', '', 'an import initialised CUDA']\n"


@pytest.mark.slow
def test_a_task_module_that_starts_the_driver_is_imported_by_each_rank(jobs, shared_library):
    def own_import() -> bool:
        return os.getpid() == IMPORTED_IN  # noqa: F821

    driver = shared_library(cuda_state.DRIVER, DRIVER)
    preamble = (
        f"import ctypes\nIMPORTED_IN = os.getpid()\nif 'TEST_SHARED' in os.environ: ctypes.CDLL({driver!r}).cuInit(0)"
    )
    job = jobs.start(own_import, ElasticTorch(nproc_per_node=2, start_method="fork"), preamble=preamble)
    assert job.result() is True and "it initialises CUDA" in job.logs()

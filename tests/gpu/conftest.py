"""`make test-gpu`. These tests take the GPUs for healthy and idle. None starts CUDA in pytest's own process."""

import os

import pytest
import torch

NEVER_TRIED = (
    "Traffic between nodes, over sockets or RDMA: every pod runs on this machine",
    "Faults of the hardware, such as ECC errors, fatal Xids and lost links: a healthy GPU cannot be made to have them",
)


@pytest.fixture
def gpu_count():
    if not (count := torch.cuda.device_count()):
        pytest.skip("needs a GPU")
    return count


@pytest.fixture(params=["cuda", pytest.param("cpu", marks=pytest.mark.exhaustive)])
def device(request):
    """With "cpu" a test runs on Gloo, which keeps it in working order where there is no GPU."""
    if request.param == "cuda":
        request.getfixturevalue("gpu_count")
    return request.param


@pytest.fixture
def ranks(device):
    """NCCL takes only one rank on a GPU."""
    return min(2, torch.cuda.device_count()) if device == "cuda" else 2


@pytest.fixture
def jobs(jobs):
    """The pods share this machine's network, and have its settings for CUDA and NCCL."""
    settings = {name: value for name, value in os.environ.items() if name.startswith(("NCCL_", "CUDA_"))}
    jobs.cluster_options |= {"isolate": False, "env": settings}
    return jobs


def pytest_terminal_summary(terminalreporter, config):
    if config.args == ["tests/gpu"]:
        skipped = terminalreporter.stats.get("skipped", [])
        lines = [f"{each.head_line}: {each.longrepr[2].removeprefix('Skipped: ')}" for each in skipped]
        terminalreporter.section("not tried")
        for line in (*lines, *NEVER_TRIED):
            terminalreporter.line(f"- {line}")

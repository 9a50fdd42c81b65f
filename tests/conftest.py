import os

import pytest

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
pytest.register_assert_rewrite("harness")

from flytekitplugins.multigpu import ElasticTorch, SafeHorovod  # noqa: E402
from harness import Jobs  # noqa: E402


@pytest.fixture
def jobs(tmp_path):
    jobs = Jobs(tmp_path)
    yield jobs
    jobs.close()


@pytest.fixture(params=[SafeHorovod, ElasticTorch], ids=["horovod", "torch"])
def config(request):
    """Runs a test on both launchers."""
    return request.param

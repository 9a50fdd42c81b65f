import pytest

from health.fake_nvml import Gpus


@pytest.fixture
def gpus(tmp_path):
    """Two healthy GPUs, for processes that are started with `gpus.environment`."""
    return Gpus(tmp_path / "gpus")

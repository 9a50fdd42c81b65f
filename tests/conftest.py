import os

import pytest

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
pytest.register_assert_rewrite("harness")

from faulty_store import FaultyStore  # noqa: E402
from flytekitplugins.multigpu import ElasticTorch, SafeHorovod  # noqa: E402
from harness import Jobs  # noqa: E402


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="Also run the cases that are marked `slow`, as CI does.")
    parser.addoption("--exhaustive", action="store_true", help="Run every case.")


def pytest_collection_modifyitems(config, items):
    skipped_marks = [] if config.getoption("--exhaustive") else ["exhaustive"]
    skipped_marks += ["slow"] if skipped_marks and not config.getoption("--slow") else []

    def left_out(item):
        marks = filter(None, map(item.get_closest_marker, skipped_marks))
        return any(not any(item.name.endswith(f"[{c}]") for c in mark.kwargs.get("except_for", ())) for mark in marks)

    config.hook.pytest_deselected(items=list(filter(left_out, items)))
    items[:] = [item for item in items if not left_out(item)]


@pytest.fixture
def jobs(tmp_path):
    jobs = Jobs(tmp_path)
    yield jobs
    jobs.close()


@pytest.fixture
def faulty_store(jobs, tmp_path):
    """The blob store of `jobs`."""
    store = FaultyStore(tmp_path)
    jobs.cluster_options["storage"] = store.endpoint
    yield store
    store.heal()
    jobs.close()
    store.close()


@pytest.fixture(params=[SafeHorovod, ElasticTorch], ids=["horovod", "torch"])
def config(request):
    """Runs a test on both launchers."""
    return request.param

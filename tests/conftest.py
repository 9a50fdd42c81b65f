import os
from collections import defaultdict

import pytest

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["DO_NOT_TRACK"] = os.environ["FLYTE_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
pytest.register_assert_rewrite("harness", "flyte2_harness")

from devcluster.waiting import TIME_SCALE  # noqa: E402
from faulty_store import FaultyStore  # noqa: E402
from flyte2_harness import Flyte2Jobs  # noqa: E402
from flytekitplugins.multigpu import ElasticTorch, SafeHorovod  # noqa: E402
from harness import Jobs  # noqa: E402


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="Also run the cases that are marked `slow`, as CI does.")
    parser.addoption("--exhaustive", action="store_true", help="Run every case.")


def _named_tests(config):
    """Those that the command line names with `::`, as a file and a name, with or without a case."""
    parts = (argument.partition("::") for argument in config.args)
    return {((config.invocation_params.dir / file).resolve(), name) for file, _, name in parts if name}


def _check_case_ids(items):
    """Or renaming a case would drop it from CI without a word."""
    unmatched = defaultdict(list)
    for item in items:
        for mark in filter(None, map(item.get_closest_marker, ("slow", "exhaustive"))):
            for case in mark.kwargs.get("except_for", ()):
                unmatched[f"{item.nodeid.partition('[')[0]}[{case}]"].append(not item.name.endswith(f"[{case}]"))
    if unknown := [name for name, misses in unmatched.items() if all(misses)]:
        raise pytest.UsageError(f"`except_for` names cases that do not exist: {', '.join(unknown)}")


@pytest.hookimpl(tryfirst=True)  # Before -k and -m leave cases out.
def pytest_collection_modifyitems(config, items):
    named = _named_tests(config)
    named_by_case = {(file, name.partition("[")[0]) for file, name in named if "[" in name}
    if not config.getoption("lf", False):
        _check_case_ids([item for item in items if (item.path, item.originalname) not in named_by_case])
    for item in items if TIME_SCALE != 1 else ():
        own = item.get_closest_marker("timeout")
        seconds = own.args[0] if own else config.getini("timeout")
        item.add_marker(pytest.mark.timeout(TIME_SCALE * float(seconds)), append=False)
    skipped_marks = [] if config.getoption("--exhaustive") else ["exhaustive"]
    skipped_marks += ["slow"] if skipped_marks and not config.getoption("--slow") else []

    def left_out(item):
        if named & {(item.path, item.name), (item.path, item.originalname)}:
            return False
        marks = filter(None, map(item.get_closest_marker, skipped_marks))
        return any(not any(item.name.endswith(f"[{c}]") for c in mark.kwargs.get("except_for", ())) for mark in marks)

    config.hook.pytest_deselected(items=list(filter(left_out, items)))
    items[:] = [item for item in items if not left_out(item)]


@pytest.fixture
def jobs(request, tmp_path):
    """On Flyte 1, unless the test is marked with `flyte2_harness.on`."""
    jobs = {"flyte1": Jobs, "flyte2": Flyte2Jobs}[getattr(request, "param", "flyte1")](tmp_path)
    yield jobs
    jobs.close()
    assert jobs.left_behind == []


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

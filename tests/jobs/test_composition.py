"""The task types inside the rest of Flyte: @dynamic, map_task, the cache, and pickled bundles."""

import gzip
import platform
from collections import OrderedDict

import cloudpickle
import flytekit
import pytest
from flytekit.core.python_auto_container import PickledEntity, PickledEntityMetadata, default_notebook_task_resolver
from flytekit.exceptions.user import FlyteRecoverableException
from flytekit.tools.translator import get_serializable

from flytekitplugins.multigpu import ElasticTorch, HorovodJob, SafeHorovod, Worker, checkpoints
from harness import needs_root
from registration import serialize, settings
from toolkit import Gang, count_run


def times_world_size(x: int) -> int:
    count_run()
    return int(Gang().sum(x))


def run_mapped(jobs, function, config, inputs, **options):
    task, code = jobs.define(function, config, **options)
    item_type = function.__annotations__["return"]

    @flytekit.workflow
    def flow() -> list[item_type]:
        return flytekit.map_task(task)(x=inputs)

    entities = OrderedDict()
    workflow = get_serializable(entities, settings(jobs.upload(code)), flow).template.to_flyte_idl()
    templates = [spec.template.to_flyte_idl() for spec in entities.values() if hasattr(spec, "docs")]
    tasks = [template for template in templates if hasattr(template, "container")]
    run = jobs.cluster.start_workflow(workflow, tasks, env={"TEST_SHARED": str(jobs.shared)})
    outcome = run.wait(240)
    assert outcome.succeeded, run.logs()
    return [item.scalar.primitive for item in outcome.outputs.literals["o0"].collection.literals]


@needs_root
@pytest.mark.slow
def test_children_of_a_dynamic_fetch_the_same_bundle(jobs):
    def parent() -> int:
        value = 1
        for child in globals()["CHILDREN"]:
            value = child(x=value)
        return value

    preamble = """
from flytekitplugins.multigpu import *
@flytekit.task(task_config=SafeHorovod(nproc_per_node=2))
def a(x: int) -> int: return times_world_size(x)
@flytekit.task(task_config=ElasticTorch(nproc_per_node=3))
def b(x: int) -> int: return times_world_size(x)
@flytekit.task(task_config=HorovodJob(worker=Worker(replicas=1), slots=2))
def c(x: int) -> int: return times_world_size(x)
CHILDREN = [a, b, c]
"""
    job = jobs.start(parent, None, decorator="dynamic", helpers=[times_world_size], preamble=preamble)
    assert job.result() == 2 * 3 * 2
    assert job.logs().count(f"Code bundle {job.bundle_uri}") == 3


@pytest.mark.parametrize(
    "config",
    [
        SafeHorovod(nproc_per_node=2),
        ElasticTorch(nnodes=2),
        pytest.param(HorovodJob(worker=Worker(replicas=1), slots=2), marks=needs_root),
    ],
    ids=["python-task", "pytorch", "mpi"],
)
@pytest.mark.exhaustive(except_for=["pytorch"])
@pytest.mark.slow
def test_map_task_runs_its_items_side_by_side(jobs, config):
    assert [item.integer for item in run_mapped(jobs, times_world_size, config, [1, 10])] == [2, 20]


@pytest.mark.slow
def test_each_item_of_a_plain_map_task_resumes_past_an_attempt_that_saved_nothing(jobs):
    def resume(x: int) -> str:
        if (run := count_run(f"runs-of-{x}")) == 0:
            state = checkpoints.scratch_dir() / "state"
            state.write_text(f"saved by {x}")
            checkpoints.save(state, step=1)
        if run < 2:
            raise FlyteRecoverableException("again")
        return checkpoints.latest().read_text()

    found = run_mapped(jobs, resume, None, [1, 2], retries=2)
    assert [item.string_value for item in found] == ["saved by 1", "saved by 2"]


def test_a_cached_task_runs_once(jobs):
    """The backend does the caching. The plugin's part is to register what a plain task does."""
    options = {"cache": True, "cache_version": "1", "cache_serialize": True}
    task, code = jobs.define(times_world_size, SafeHorovod(nproc_per_node=2), **options)
    ours, plain = serialize(task), serialize(jobs.define(times_world_size, None, **options)[0])
    for template in (ours, plain):
        template.metadata.ClearField("generates_deck")
    assert ours.metadata.discoverable and (ours.metadata, ours.interface) == (plain.metadata, plain.interface)
    bundle = jobs.upload(code)
    first, second = (jobs.launch(task, bundle, {"x": 4}).outcome() for _ in range(2))
    assert first.outputs == second.outputs
    assert second.outputs.literals["o0"].scalar.primitive.integer == 8
    assert (jobs.shared / "runs-0").read_text() == "."


def test_a_pickled_bundle(jobs):
    @flytekit.task(task_config=ElasticTorch(nnodes=2))
    def task(x: int) -> int:
        import os

        return x * int(os.environ["WORLD_SIZE"])

    task.set_resolver(default_notebook_task_resolver)
    name = default_notebook_task_resolver.loader_args(settings(), task)[1]
    pickled = cloudpickle.dumps(PickledEntity(PickledEntityMetadata(platform.python_version()), {name: task}))
    (jobs.shared / "pkl.gz").write_bytes(gzip.compress(pickled))
    assert jobs.launch(task, jobs.cluster.upload(jobs.shared / "pkl.gz"), {"x": 21}).result() == 42

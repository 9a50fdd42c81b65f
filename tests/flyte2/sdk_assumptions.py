"""What `adapters/flyte2/` takes for granted about the SDK. Run this first on a new version, through test_internals."""

import asyncio
import contextlib
import gzip
import inspect
import logging
import multiprocessing
import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib import metadata
from pathlib import Path

import cloudpickle
import flyte
import flyte.errors
import flyte.report
import flyte.storage
import fsspec
import obstore
import pytest
from flyte._bin import runtime
from flyte._internal.controllers._local_controller import LocalController
from flyte._internal.controllers.remote._controller import RemoteController
from flyte._internal.runtime import convert, entrypoints, io, taskrunner
from flyte.io import Dir, File
from flyte.models import RawDataPath
from flyte.syncify import syncify
from packaging.requirements import Requirement

from devcluster.storage import BlobStore, S3Server
from flytekitplugins.multigpu.adapters import workloads
from flytekitplugins.multigpu.adapters.flyte2 import child_tasks, filesystems, internals
from flytekitplugins.multigpu.adapters.flyte2.workload import WORKLOAD
from flytekitplugins.multigpu.protocol.failure import Failure
from flytekitplugins.multigpu.rank import helper_deaths
from flytekitplugins.multigpu.report.core import deck
from flytekitplugins.multigpu.storage import blobs
from flytekitplugins.multigpu.storage.errors import outage_behind
from flytekitplugins.multigpu.system import memory

env = flyte.TaskEnvironment("assumptions", image="example/image:1")


@env.task
def child() -> int:
    return 1


@env.task
def act(how: str) -> str:
    if how == "child":
        return str(child())
    if how == "trace":
        return flyte.trace(lambda: "traced")()
    if how == "function":
        return internals.running_function().__name__
    if how == "checkpoint":
        own = flyte.Checkpoint("own")
        with internals.rank_context(own, is_local=True):
            return f"{flyte.ctx().checkpoint is own} {flyte.ctx().mode}"
    raise ValueError(how)


@env.task
async def act_async() -> str:
    return internals.running_function().__name__


def in_a_fork(function):
    """The hooks are for one action in a process."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    internals.make_forks_safe()
    (process := context.Process(target=lambda: theirs.send(function()), daemon=True)).start()
    theirs.close()
    assert ours.poll(120), "the fork hangs"
    answer = ours.recv()
    process.join()
    return answer


def command_in(folder, *loader):
    return [
        *("a0", "--inputs", str(folder / "inputs.pb"), "--outputs-path", str(folder / "out"), "--version", "1"),
        *("--raw-data-path", str(folder / "raw"), "--run-base-dir", str(folder), "--name", "a0", "--run-name", "run"),
        *("--project", "p", "--domain", "d", "--org", "o", "--checkpoint-path", str(folder / "saved"), *loader),
    ]


def run_action(folder, task, *inputs, stand_in=None, variables=()):
    def run():
        os.environ.update(variables, FLYTE_INTERNAL_EXECUTION_DOMAIN="initialised")
        (folder / "inputs.pb").write_bytes(asyncio.run(internals.serialized_inputs(task, *inputs)))
        seen = []

        async def around(step):
            seen.append("step")
            return await step()

        result = internals.run_action(
            command_in(folder),
            lambda: seen.append(flyte.current_domain()) or task,
            is_local=True,
            stand_in=stand_in,
            on_controller=lambda _: seen.append("controller"),
            around_inputs=around,
            around_outputs=around,
        )
        return result if isinstance(result, Failure) else asyncio.run(internals.returned_value(task, result)), seen

    return in_a_fork(run)


def test_the_installed_version_is_in_the_stated_range():
    stated = (Path(__file__).parents[2] / "pyproject.toml").read_text().split('flyte2 = ["')[1].partition('"')[0]
    assert metadata.version("flyte") in Requirement(stated).specifier


def test_an_action_passes_each_hook_once_and_stores_nothing(tmp_path):
    assert run_action(tmp_path, act, "child") == ("1", ["initialised", "controller", "step", "step"])
    assert not list((tmp_path / "out").glob("*.pb"))


def test_a_launchers_variables_change_nothing(tmp_path):
    variables = {"TORCHELASTIC_RUN_ID": "1", "RANK": "1", "JOBSET_RESTART_ATTEMPT": "0", "JOBSET_MAX_RESTARTS": "2"}
    (old := tmp_path / "out/error.pb").parent.mkdir()
    old.write_bytes(b"old")
    failure, _ = run_action(tmp_path, act, "boom", variables=variables)
    assert (failure.code, failure.detail, old.read_bytes()) == ("ValueError", "boom", b"old")


@pytest.mark.parametrize("how", ["child", "trace"])
def test_a_stand_in_gets_the_calls_for_the_controller(tmp_path, how):
    failure, _ = run_action(tmp_path, act, how, stand_in=child_tasks.Refusal())
    assert ("A rank cannot call a task" in failure.detail, failure.recoverable) == (True, False)


def test_the_context_takes_another_checkpoint_and_mode(tmp_path):
    assert run_action(tmp_path, act, "checkpoint")[0] == "True local"


def test_the_running_function_is_on_the_stack(tmp_path):
    assert (run_action(tmp_path, act, "function")[0], run_action(tmp_path, act_async)[0]) == ("act", "act_async")


def test_what_loads_the_task_passes_its_other_arguments_on():
    passed = inspect.signature(entrypoints.load_and_run_task).parameters.keys() - {"resolver", "resolver_args"}
    assert passed <= inspect.signature(taskrunner.convert_and_run).parameters.keys()


def test_a_pickle_is_loaded_from_where_the_agent_puts_it(tmp_path):
    (tmp_path / "pkl.gz").write_bytes(gzip.compress(cloudpickle.dumps(child)))
    command = command_in(tmp_path, "--pkl", "s3://absent/code_bundle.pkl.gz", "--dest", str(tmp_path))
    assert internals.load_task(command).name == child.name


def test_the_background_loop_stops_and_comes_back_in_each_process():
    @syncify
    async def answer():
        return 42

    internals.prepare_to_fork()
    assert "flyte_syncify" not in [thread.name for thread in threading.enumerate()]
    assert (in_a_fork(answer), answer(), in_a_fork(answer)) == (42, 42, 42)


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (KeyError("k"), ("KeyError", True, "user")),
        (flyte.errors.RuntimeUserError("Code", "m"), ("Code", True, "user")),
        (flyte.errors.NonRecoverableError("m"), ("NonRecoverableError", False, "user")),
        (flyte.errors.RuntimeSystemError("Code", "m"), ("Code", True, "system")),
    ],
)
def test_the_retry_classes(error, expected):
    failure = internals.failure_of(error)
    assert (failure.code, failure.recoverable, failure.origin) == expected


@pytest.mark.parametrize(("kills", "raised"), [(0, flyte.errors.RuntimeUserError), (1, flyte.errors.OOMError)])
def test_a_parent_gets_a_kill_for_memory_as_its_own_class(kills, raised, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "oom_kills", lambda: kills)
    failure = helper_deaths.as_crash(Failure("", ""), "rank 0", helper_deaths.Death("a worker", -9))
    (file := tmp_path / "error.pb").write_bytes(WORKLOAD.error_document(failure, failure.text()))
    error = convert.convert_error_to_native(asyncio.run(io.load_error(str(file))))
    assert (type(error), "raise the task's `memory`" in str(error)) == (raised, True)


def test_the_debugger_and_the_wrapper_are_asked_for_by_these_variables(tmp_path, monkeypatch):
    monkeypatch.setenv("ACTION_NAME", "a0")
    assert not internals.wants_debugger(command_in(tmp_path))
    monkeypatch.setenv(runtime.FLYTE_ENABLE_VSCODE_KEY, "1")
    assert internals.wants_debugger(command_in(tmp_path))
    assert f'"{internals.WRAPPER_VARIABLE}"' in inspect.getsource(runtime)


def test_a_controller_waits_in_these_coroutines():
    assert all(inspect.iscoroutinefunction(getattr(RemoteController, name)) for name in child_tasks.WAITS)
    assert "self.submit(" in inspect.getsource(LocalController.submit_sync)
    assert "self.submit(" in inspect.getsource(RemoteController.submit_sync)


def test_the_log_lines_that_ranks_leave_out(tmp_path):
    def logged():
        logging.getLogger("flyte").addFilter((records := []).append)
        options = {"on_controller": id, "around_inputs": lambda step: step(), "around_outputs": lambda step: step()}
        (tmp_path / "inputs.pb").write_bytes(asyncio.run(internals.serialized_inputs(act, "boom")))
        internals.run_action(command_in(tmp_path), lambda: act, is_local=True, stand_in=None, **options)
        return sum(map(internals.logs_start_or_end, records)), sum(map(internals.logs_the_tasks_error, records))

    assert in_a_fork(logged) == (2, 1)


def test_a_local_run_passes_its_callers_settings_on():
    def passed_on():
        flyte.init(project="p", storage=flyte.storage.S3(endpoint="http://127.0.0.1:1"))
        return internals.variables_of_init()

    assert in_a_fork(passed_on) == {"FLYTE_INTERNAL_EXECUTION_PROJECT": "p", "FLYTE_AWS_ENDPOINT": "http://127.0.0.1:1"}


def test_a_sync_parent_learns_that_its_controller_has_failed():
    class Failing(RemoteController):
        def __init__(self): ...

        async def submit(self, *_):
            await asyncio.Event().wait()

        async def watch_for_errors(self):
            raise flyte.errors.RuntimeSystemError("InformerWatchFailure", "gone")

    assert "InformerWatchFailure" in inspect.getsource(RemoteController.watch_for_errors)
    child_tasks.declare_waits(controller := Failing())
    with ThreadPoolExecutor() as pool, pytest.raises(flyte.errors.RuntimeSystemError, match="gone"):
        pool.submit(asyncio.run, asyncio.wait_for(controller.submit(child), 120)).result()


def test_an_images_variables_are_in_its_layers():
    assert internals.image_variables(flyte.Image.from_debian_base().with_env_vars({"A": "1"}))["A"] == "1"


def test_the_stores_settings_are_the_sdks_and_its_handler_is_not_used(monkeypatch):
    for kind, variables in (
        (flyte.storage.S3, filesystems.S3_VARIABLES),
        (flyte.storage.ABFS, filesystems.AZURE_VARIABLES),
    ):
        for name, variable in variables.items():
            monkeypatch.setenv(variable, name)
        assert [getattr(kind.auto(), name) for name in variables] == list(variables)
    assert not fsspec.get_filesystem_class("s3").__module__.startswith("s3fs")
    ours = filesystems.connect("s3://bucket/key", anonymous=False)
    assert (type(ours).__module__, ours.endpoint_url, ours.key) == ("s3fs.core", "endpoint", "access_key_id")


def test_writes_stay_conditional_beside_the_sdk(tmp_path, monkeypatch):
    with contextlib.closing(S3Server(tmp_path)) as server:
        for name, value in {**server.endpoint.environment(), workloads.VARIABLE: "flyte2"}.items():
            monkeypatch.setenv(name, value)
        uri = f"{BlobStore(server.endpoint).base}/verdict"
        assert (blobs.create(uri, b"first"), blobs.create(uri, b"second")) == (b"first", b"first")
        assert blobs.writes_conditionally(f"{uri}-folder")


def test_files_and_the_report_move_through_the_public_functions():
    uses = {
        "storage.get": (File.download, Dir.download, Dir.download_sync),
        "storage.put": (File.from_local, File.from_local_sync, Dir.from_local, Dir.from_local_sync),
        "storage.get_random_local_path": (File.download, Dir.download_sync),
        "storage.put_stream": (flyte.report.flush.fn,),
    }
    assert [(name, each) for name, users in uses.items() for each in users if name not in inspect.getsource(each)] == []
    assert "flyte-tmp-" in flyte.storage.get_random_local_path("name").parents[1].name


def test_addresses_are_drawn_from_random():
    def drawn():
        random.seed(0)
        return RawDataPath(path="memory://raw").get_random_remote_path()

    assert drawn() == drawn()


def test_the_report_has_the_tabs_that_ours_is_added_to():
    page = flyte.report.Report("name").get_final_report().encode()
    assert 0 <= page.find(deck._TABS) < page.find(deck._PANES)


@pytest.mark.parametrize(("answer", "is_outage"), [("503", True), ("429", True), ("none", True), ("400", False)])
def test_obstore_words_an_outage_so(answer, is_outage):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if answer != "none":
                self.send_error(int(answer))

    with HTTPServer(("127.0.0.1", 0), Handler) as server, pytest.raises(Exception) as raised:
        threading.Thread(target=server.handle_request, daemon=True).start()
        options = {"client_options": {"allow_http": True}, "retry_config": {"max_retries": 0}, "skip_signature": True}
        obstore.get(obstore.store.S3Store("b", endpoint=f"http://127.0.0.1:{server.server_port}", **options), "key")
    assert bool(outage_behind(raised.value)) == is_outage


def test_entry_points_are_read_once_unless_the_bundle_has_some(tmp_path, monkeypatch):
    from flyte._utils.entry_points import entry_points

    assert not entry_points(group="bundled")
    (folder := tmp_path / "mine.egg-info").mkdir()
    (folder / "PKG-INFO").write_text("Name: mine\n")
    (folder / "entry_points.txt").write_text("[bundled]\nplugin = mine\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert not entry_points(group="bundled")
    internals.notice_bundled_plugins()
    assert entry_points(group="bundled").names == {"plugin"}

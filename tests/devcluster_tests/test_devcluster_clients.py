"""The command, and flytekit's own clients against it."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import grpc
import pytest
from flyteidl.admin.execution_pb2 import ExecutionCreateRequest
from flyteidl.admin.task_execution_pb2 import TaskExecutionListRequest
from flyteidl.admin.task_pb2 import TaskCreateRequest
from flyteidl.core.execution_pb2 import TaskExecution
from flyteidl.core.identifier_pb2 import TASK
from flyteidl.service.admin_pb2_grpc import AdminServiceStub
from flytekit.configuration import Config
from flytekit.exceptions.user import FlyteEntityNotExistException
from flytekit.models.core.execution import WorkflowExecutionPhase
from flytekit.remote import FlyteRemote

import devcluster
from devcluster.server.serve import serve
from devcluster.state import State
from devcluster_tests.shell_tasks import IDLE, eventually, pytorch, shell

COMMAND = Path(devcluster.__file__).parents[1] / "dev-cluster"


class Session:
    def __init__(self, directory):
        self.directory = shutil.copytree(Path(__file__).with_name("flows"), directory / "my flows")
        self.config = directory / "state" / "config.yaml"
        self.env = {
            **os.environ,
            "VIRTUAL_ENV": sys.prefix,
            "DEV_CLUSTER_STATE": str(self.config.parent),
            "FLYTECTL_CONFIG": str(self.config),
            "AWS_EC2_METADATA_DISABLED": "true",
            "COLUMNS": "500",
        }

    def run(self, *argv, status=0):
        done = subprocess.run(argv, cwd=self.directory, env=self.env, capture_output=True, text=True, timeout=200)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    def pyflyte(self, *args, status=0):
        return self.run(Path(sys.executable).with_name("pyflyte"), *args, status=status)

    @contextlib.contextmanager
    def up(self, *options):
        try:
            yield self.run(COMMAND, "up", *options)
        finally:
            self.run(COMMAND, "down")


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    session = Session(tmp_path_factory.mktemp("clients"))
    with session.up():
        session.pyflyte("register", "stock_flows.py")
        yield session


@pytest.fixture(scope="module")
def remote(session):
    return FlyteRemote(Config.auto(str(session.config)), default_project="flytesnacks", default_domain="development")


def finish(remote, execution):
    return remote.wait(execution, timeout=200, poll_interval=0.2)


@pytest.mark.exhaustive
def test_run_fetch_logs_and_status_on_s3(tmp_path):
    session = Session(tmp_path)
    (session.directory / "quiet.txt").write_text("hello")
    with session.up("--storage", "s3") as banner:
        assert re.search(r"endpoint: dns:///127.0.0.1:\d+", banner)[0] in session.config.read_text()
        run = ["run", "--remote", "--wait", "--poll-interval", "1", "--name", "loud"]
        session.pyflyte(*run, "stock_flows.py", "shout", "--text", "quiet.txt")
        session.pyflyte("fetch", "flyte://v1/flytesnacks/development/loud/n0/o/o0", "fetched/")
        assert [path.read_text() for path in session.directory.glob("fetched/**/loud.txt")] == ["HELLO"]
        assert re.search(r"loud +SUCCEEDED +stock_flows.shout", session.run(COMMAND, "status"))
    assert "[n0-0] shouted" in session.run(COMMAND, "logs", "-f")
    assert "not running" in session.run(COMMAND, "status", status=1)


@pytest.mark.exhaustive
def test_a_workflow_with_everything(session, remote):
    """A sub-workflow, a checkpointed retry, a dynamic task, a map task, an offloaded literal and a node override."""
    run = ["run", "--remote", "--name", "everything", "stock_flows.py", "everything"]
    session.pyflyte(*run)
    execution = finish(remote, remote.fetch_execution(name="everything"))
    assert execution.error is None, execution.error.message
    assert execution.outputs["o0"] == f"got [5, 10] {3 << 20} mint"
    assert len(execution.node_executions) == 4


@pytest.mark.slow
def test_registered_tasks_are_cached_by_their_inputs(remote):
    draw = remote.fetch_task(name="stock_flows.draw")
    first, other = [finish(remote, started) for started in [remote.execute(draw, {"seed": seed}) for seed in (1, 2)]]
    again = finish(remote, remote.execute(draw, {"seed": 1}))
    assert first.outputs["o0"] == again.outputs["o0"] != other.outputs["o0"]


def test_an_error_reaches_the_client(remote):
    execution = finish(remote, remote.execute(remote.fetch_task(name="stock_flows.crash"), {}))
    assert "no good" in execution.error.message


def test_terminate(remote):
    execution = remote.sync(remote.execute(remote.fetch_task(name="stock_flows.nap"), {}), sync_nodes=True)
    assert not execution.is_done
    remote.terminate(execution, "enough")
    closure = finish(remote, execution).closure
    assert (closure.phase, closure.abort_metadata.cause) == (WorkflowExecutionPhase.ABORTED, "enough")


def test_suspend_and_resume(tmp_path, cluster):
    session = Session(tmp_path)
    session.config.parent.mkdir()
    template = pytorch(shell(IDLE))
    template.id.resource_type = TASK
    with serve(cluster) as endpoint, grpc.insecure_channel(endpoint, [("grpc.enable_http_proxy", 0)]) as channel:
        State(session.config.parent).announce(endpoint=endpoint)
        admin = AdminServiceStub(channel)
        admin.CreateTask(TaskCreateRequest(id=template.id, spec={"template": template}))
        admin.CreateExecution(ExecutionCreateRequest(name="queued", spec={"launch_plan": template.id}))
        eventually(lambda: len(cluster.platform.pods) == 2 or None)
        session.run(COMMAND, "suspend", "queued")
        node = {"node_id": "n0", "execution_id": {"name": "queued"}}
        [attempt] = admin.ListTaskExecutions(TaskExecutionListRequest(node_execution_id=node)).task_executions
        assert (attempt.closure.phase, cluster.processes()) == (TaskExecution.QUEUED, [])
        session.run(COMMAND, "resume", "queued")
        eventually(lambda: len(cluster.platform.pods) == 4 or None)
        assert "no execution absent" in session.run(COMMAND, "suspend", "absent", status=1)


def test_unknown_things_are_not_found(session, remote):
    with pytest.raises(FlyteEntityNotExistException):
        remote.fetch_task(name="absent", version="1")
    assert "no such logs" in session.run(COMMAND, "logs", "absent", status=1)


@pytest.mark.slow
def test_a_conditional_is_refused_at_registration(session):
    output = session.pyflyte("run", "--remote", "branching_flow.py", "choose", "--value", "1", status=1)
    assert "is a conditional" in output

"""flytekit's own commands, unmodified, on a machine where Horovod cannot be imported."""

import os
import subprocess
import sys
import sysconfig
import tarfile
from pathlib import Path

import pytest
from flyteidl.admin.task_pb2 import TaskSpec
from flytekit.configuration import Config
from flytekit.remote import FlyteRemote

DEV_CLUSTER = Path(__file__).parents[2] / "dev-cluster" / "dev-cluster"
PYFLYTE = Path(sysconfig.get_path("scripts"), "pyflyte")
FLOWS = """
from flytekit import PodTemplate, task, workflow
from flytekitplugins.multigpu import SafeHorovod

@task(task_config=SafeHorovod(nnodes=2))
def total(x: int) -> int:
    import horovod.torch as hvd
    hvd.init()
    return sum(hvd.allgather_object(x))

@workflow
def flow(x: int) -> int:
    return total(x=x).with_overrides(pod_template=PodTemplate(labels={"team": "vision"}))
"""


@pytest.fixture
def run(tmp_path):
    (tmp_path / "project" / "flows").mkdir(parents=True)
    (tmp_path / "project" / "flows" / "__init__.py").touch()
    (tmp_path / "project" / "flows" / "main.py").write_text(FLOWS)
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['horovod'] = sys.modules['torch'] = None")
    environment = {
        **os.environ,
        "PYTHONPATH": str(tmp_path),
        "VIRTUAL_ENV": sys.prefix,
        "DEV_CLUSTER_STATE": str(tmp_path / "state"),
        "FLYTECTL_CONFIG": str(tmp_path / "state" / "config.yaml"),
    }
    return lambda *command: subprocess.run(command, cwd=tmp_path / "project", env=environment, check=True, timeout=200)


def stages(arguments):
    return [word for word in arguments if word.startswith(("flyte-multigpu", "pyflyte", "horovodrun"))]


IN_ORDER = ["flyte-multigpu", "pyflyte-fast-execute", "horovodrun", "pyflyte-execute"]


@pytest.mark.exhaustive
def test_register_and_execute_on_s3(run, tmp_path):
    run(DEV_CLUSTER, "up", "--storage", "s3")
    try:
        run(PYFLYTE, "register", "--version", "1", "flows")
        remote = FlyteRemote(Config.auto(str(tmp_path / "state" / "config.yaml")), "flytesnacks", "development")
        (container,) = remote.fetch_task(name="flows.main.total", version="1").k8s_pod.pod_spec["containers"]
        assert stages(container["args"]) == IN_ORDER
        execution = remote.execute(remote.fetch_workflow(name="flows.main.flow", version="1"), {"x": 21})
        assert remote.wait(execution, timeout=200, poll_interval=1).outputs["o0"] == 42
    finally:
        run(DEV_CLUSTER, "down")


def test_package_fast(run, tmp_path):
    run(PYFLYTE, "--pkgs", "flows", "package", "--fast", "--output", tmp_path / "package.tgz")
    with tarfile.open(tmp_path / "package.tgz") as package:
        (member,) = [member for member in package if "flows.main.total" in member.name]
        pod = TaskSpec.FromString(package.extractfile(member).read()).template.k8s_pod
    arguments = list(pod.pod_spec["containers"][0]["args"])
    assert stages(arguments) == IN_ORDER
    assert "{{ .remote_package_path }}" in arguments

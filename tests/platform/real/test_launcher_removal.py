"""A worker removes its job's lost launcher from a real kube-apiserver, with its own service account's token."""

import json
import socket
import uuid
from pathlib import Path

import pytest
from kubernetes.config import incluster_config

from devcluster.waiting import wait_until
from flytekitplugins.multigpu.adapters.kubeflow import launcher_removal
from flytekitplugins.multigpu.adapters.kubeflow.launcher_removal import LauncherRemoval, RemoveLauncher
from flytekitplugins.multigpu.system.child import Channel

ROLE = Path(__file__).parents[3] / "dev-cluster/real/manifests/lost-launcher.yaml"
SILENT, OTHER = "10.1.0.1", "10.1.0.2"


class Job:
    def __init__(self, kubectl):
        self.kubectl, self.name, self.uid = kubectl, f"job-{uuid.uuid4().hex[:8]}", str(uuid.uuid4())
        self.create("worker-0")

    def create(self, role, address=SILENT, phase="Running", owner=None):
        name, owner = f"{self.name}-{role}", {"kind": "MPIJob", "name": self.name, "uid": owner or self.uid}
        metadata = {"name": name, "ownerReferences": [{"apiVersion": "kubeflow.org/v1", **owner}]}
        spec = {"nodeName": "lost", "containers": [{"name": "mpi", "image": "none:1"}]}
        self.kubectl("create", objects=[{"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}])
        status = json.dumps({"status": {"phase": phase, "podIP": address}})
        self.kubectl("patch", "pod", name, "--subresource=status", "--type=merge", "-p", status).check_returncode()

    def has_launcher(self):
        return self.kubectl("get", "pod", f"{self.name}-launcher").returncode == 0

    def remove_launcher(self):
        ours, theirs = socket.socketpair()
        with ours, theirs:
            agent = Channel(ours)
            agent.send(RemoveLauncher("tasks", f"{self.name}-worker-0", f"{self.name}-launcher", (SILENT,)))
            launcher_removal.main(Channel(theirs))
            return agent.receive(LauncherRemoval)


@pytest.fixture
def job(kubectl, tmp_path, monkeypatch):
    (tmp_path / "token").write_text(kubectl("create", "token", "default").stdout.strip())
    monkeypatch.setattr(incluster_config, "SERVICE_TOKEN_FILENAME", str(tmp_path / "token"))
    monkeypatch.setattr(incluster_config, "SERVICE_CERT_FILENAME", str(kubectl.certificate))
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(kubectl.port))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return Job(kubectl)


def await_right(kubectl, answer):
    question = ("auth", "can-i", "delete", "pods", "--as=system:serviceaccount:tasks:default")
    wait_until(lambda: kubectl(*question).stdout.strip() == answer, 60, lambda: f"the answer is not {answer}")


@pytest.fixture
def granted(kubectl):
    kubectl("create", "--filename", ROLE).check_returncode()
    await_right(kubectl, "yes")
    yield
    kubectl("delete", "--filename", ROLE).check_returncode()
    await_right(kubectl, "no")


def test_without_the_role_the_right_is_named(job):
    job.create("launcher")
    assert job.remove_launcher() == LauncherRemoval(obstacle="its service account may not get and delete pods")
    assert job.has_launcher()


def test_a_launcher_that_stays_terminating_is_removed_once(job, granted):
    job.create("launcher")
    job.kubectl("delete", "pod", f"{job.name}-launcher", "--wait=false").check_returncode()
    assert job.has_launcher()
    assert job.remove_launcher() == LauncherRemoval(removed=True)
    assert not job.has_launcher()
    assert job.remove_launcher() == LauncherRemoval()


@pytest.mark.parametrize(
    "launcher",
    [{"address": OTHER}, {"phase": "Succeeded"}, {"owner": str(uuid.UUID(int=1))}],
    ids=["its successor", "one that has ended", "another job's"],
)
def test_no_other_launcher_is_touched(job, granted, launcher):
    job.create("launcher", **launcher)
    assert job.remove_launcher() == LauncherRemoval()
    assert job.has_launcher()

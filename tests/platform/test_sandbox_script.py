"""The sandbox script's logic. Its four programs are stand-ins that note how they were called."""

import shutil
import subprocess
from pathlib import Path

import pytest

REAL = Path(__file__).parents[2] / "dev-cluster" / "real"
STAND_IN = """#!/bin/bash
call="${0##*/} $*"
state=$HOME/.flyte/sandbox
echo "$call" >>"$HOME/calls"
[[ -n $FAILING && $call == *"$FAILING"* ]] && exit 1
case $call in
    "flytectl demo start"*) [[ ! -e $state/config.yaml ]] && mkdir -p "$state" && echo up >"$state/kubeconfig" ;;
    "flytectl demo reload") grep -q "mpi: mpi" "$state/config.yaml" ;;
    "flytectl demo teardown"*) rm "$state/kubeconfig" ;;
    *"get deployment"*) echo "checksum/extra-configuration: 1" ;;
    "docker image inspect"*) echo sha256:0123456789abcdef ;;
    pyflyte*) [[ -f smoke.py && $FLYTECTL_CONFIG == "$HOME/.flyte/config-sandbox.yaml" ]] ;;
esac
"""


class Sandbox:
    def __init__(self, home):
        self.home, self.programs, self.config = home, home / "bin", home / ".flyte" / "sandbox" / "config.yaml"
        self.programs.mkdir()
        for name in ("docker", "flytectl", "kubectl", "pyflyte"):
            (self.programs / name).write_text(STAND_IN)
            (self.programs / name).chmod(0o755)
        # A PATH of only these, so that no real docker or kubectl can be reached.
        for name in ("bash", "cat", "cp", "dirname", "git", "grep", "head", "mkdir", "rm", "sleep"):
            (self.programs / name).symlink_to(shutil.which(name))
        self._script = shutil.copytree(REAL, home / "checkout" / "dev-cluster" / "real") / "sandbox"

    def run(self, *arguments, **variables):
        (self.home / "calls").write_text("")
        env = {"HOME": str(self.home), "PATH": str(self.programs), "SANDBOX_WAIT_SECONDS": "0", **variables}
        result = subprocess.run([self._script, *arguments], env=env, capture_output=True, text=True)
        self.calls = (self.home / "calls").read_text().splitlines()
        return result

    def position(self, words):
        return next((index for index, call in enumerate(self.calls) if words in call), None)


@pytest.fixture
def sandbox(tmp_path):
    return Sandbox(tmp_path)


def test_from_nothing_to_the_smoke_workflow_and_back(sandbox):
    result = sandbox.run()
    assert (result.returncode, result.stdout.splitlines()[-1]) == (0, "==> Every task type works."), result.stderr
    steps = [
        "demo start --version v1.16.8",
        "apply --server-side --kustomize",
        "rollout status deployment/training-operator",
        "pod-template.yaml",
        "demo reload",
        "rollout status deployment/flyte-sandbox",
        "docker push localhost:30000/flyte-multigpu:0123456789ab",
        "--image localhost:30000/flyte-multigpu:0123456789ab smoke.py smoke",
    ]
    positions = [sandbox.position(step) for step in steps]
    assert positions == sorted(positions)
    own_cluster = f"kubectl --kubeconfig {sandbox.config.with_name('kubeconfig')} "
    assert all(call.startswith(own_cluster) for call in sandbox.calls if call.startswith("kubectl"))

    assert sandbox.run(IMAGE="mine:1").returncode == 0
    assert sandbox.position("demo start") is None and sandbox.position("docker build") is None
    assert "--image mine:1" in sandbox.calls[-1]

    assert sandbox.run("down").returncode == 0
    assert not sandbox.config.exists()
    assert "the sandbox is not up" in sandbox.run("smoke").stderr


def test_a_configuration_left_by_an_earlier_sandbox_is_gone_before_the_start(sandbox):
    sandbox.config.parent.mkdir(parents=True)
    shutil.copy(REAL / "sandbox-config.yaml", sandbox.config)
    assert sandbox.run("up").returncode == 0


def test_the_users_own_configuration_is_kept(sandbox):
    sandbox.config.parent.mkdir(parents=True)
    sandbox.config.write_text("mine: 1\n")
    assert "holds your own settings" in sandbox.run("up").stderr
    sandbox.run("down")
    assert sandbox.config.read_text() == "mine: 1\n"


@pytest.mark.parametrize(
    ("failing", "words"),
    [
        ("docker info", "engine does not answer"),
        ("demo start", ""),
        ("deployment/training-operator", ""),
        ("get deployment", "has not taken up"),
        ("docker build", ""),
        ("pyflyte run", "the smoke workflow failed"),
    ],
)
def test_it_stops_at_a_step_that_fails(sandbox, failing, words):
    result = sandbox.run(FAILING=failing)
    assert result.returncode == 1 and words in result.stderr
    assert failing in sandbox.calls[-1]
    assert "Every task type works" not in result.stdout


def test_missing_programs_are_named_before_anything_starts(sandbox):
    for name in ("flytectl", "kubectl"):
        (sandbox.programs / name).unlink()
    assert "not on PATH: flytectl kubectl." in sandbox.run().stderr
    assert sandbox.calls == []
    assert sandbox.run("upp").returncode == 2

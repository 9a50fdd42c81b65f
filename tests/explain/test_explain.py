"""`flyte-multigpu explain`, and the fleet-wide report_only."""

import json
import os
import subprocess
import sys
import uuid
from pathlib import Path

import pytest
from click.testing import CliRunner
from flytekit.image_spec.image_spec import ImageBuildEngine

from flytekitplugins.multigpu import ElasticTorch
from flytekitplugins.multigpu.cli import main
from flytekitplugins.multigpu.settings.platform import SettingError, resolve

POD_TEMPLATE = Path(__file__).parents[2] / "dev-cluster" / "real" / "manifests" / "pod-template.yaml"
MODULE = """
from flytekit import ImageSpec, PodTemplate, Resources, task
from kubernetes.client import V1Container, V1PodSpec, V1VolumeMount
from flytekitplugins.multigpu import *

print("noise")

@task
def plain() -> None:
    pass

@task(task_config={})
def train() -> None:
    import torch
"""
GIT = "git+https://example.invalid/multigpu.git@0123abc"


@pytest.fixture
def invoke(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(ImageBuildEngine, "build", lambda spec: pytest.fail("explain built an image"))

    def invoke(config, *options, task="train", **variables):
        file = tmp_path / f"flow_{uuid.uuid4().hex}.py"
        file.write_text(MODULE.format(config))
        env = {f"FLYTE_MULTIGPU_{name}": value for name, value in variables.items()}
        return CliRunner().invoke(main, ["explain", str(file), task, *map(str, options)], env=env)

    return invoke


@pytest.fixture
def explained(invoke):
    def explained(config, *options, **variables):
        result = invoke(config, "--json", *options, **variables)
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout)

    return explained


def settings_of(document):
    return {row["name"]: (row["value"], row["source"]) for row in document["settings"]}


def test_the_pods_of_an_mpi_job(explained):
    image = "ImageSpec(name='workers', registry='localhost:30000')"
    worker = f"Worker(replicas=3, image={image}, limits=Resources(gpu='2'))"
    document = explained(f"HorovodJob(worker={worker}, slots=2), limits=Resources(mem='8Gi')")
    assert [(pods["role"], pods["count"]) for pods in document["pods"]] == [("worker", 3), ("launcher", 1)]
    worker, launcher = (pods["spec"]["containers"][0] for pods in document["pods"])
    assert worker["image"].startswith("localhost:30000/workers:")
    assert worker["resources"]["limits"] == {"memory": "8Gi", "nvidia.com/gpu": "2"}
    assert launcher["resources"] == {"limits": {"memory": "8Gi"}}
    programs = ["flyte-multigpu", "pyflyte-fast-execute", "horovodrun", "pyflyte-execute"]
    assert [word for word in worker["command"] + worker["args"] if word in programs] == programs
    assert document["warnings"] == []


def test_each_setting_names_its_source(explained):
    defaults = {"TIMEOUT_IDLE": "1 h", "TIMEOUT_STARTUP": 1, "TIMEOUT_SHUTDOWN": 1, "TIMEOUT_HANG": 120}
    document = explained(
        f"ElasticTorch(timeouts=Timeouts(collective=60)), container_image=multigpu_image({GIT!r}, defaults={defaults}),"
        "environment={'FLYTE_MULTIGPU_MAX_RESTARTS': '1'}",
        *("--pod-template", POD_TEMPLATE),
        TIMEOUT_STARTUP="10m",
        MAX_RESTARTS="9",
        CACHE_DIR="/cache",
    )
    assert settings_of(document) == {
        "timeouts.startup": ("600 s", "FLYTE_MULTIGPU_TIMEOUT_STARTUP in this shell"),
        "timeouts.hang": ("60 s", "follows collective, in place of 120 s (FLYTE_MULTIGPU_TIMEOUT_HANG in the image)"),
        "timeouts.collective": ("60 s", "the task's config"),
        "timeouts.idle": ("3600 s", "FLYTE_MULTIGPU_TIMEOUT_IDLE in the image"),
        "timeouts.node_lost": ("30 s", "default"),
        "timeouts.shutdown": ("55 s", "FLYTE_MULTIGPU_TIMEOUT_SHUTDOWN in the PodTemplate"),
        "timeouts.total": ("off", "default"),
        "max_restarts": ("1", "FLYTE_MULTIGPU_MAX_RESTARTS in the task's environment"),
        "report_only": ("False", "default"),
        "start_method": ("forkserver", "default"),
        "skip_checks": ("none", "default"),
        "cache_dir": ("/cache", "FLYTE_MULTIGPU_CACHE_DIR in this shell"),
    }
    assert document["warnings"] == []


def test_the_time_to_a_verdict(explained):
    timeouts = "startup=100, hang=10, collective=200, idle=50, node_lost=7, shutdown=3"
    document = explained(f"SafeHorovod(nnodes=2, max_restarts=1, timeouts=Timeouts({timeouts}))")
    times = [(row["noticed_seconds"], row["verdict_seconds"]) for row in document["deadlines"]]
    assert times == [(100, 100), (7, 17), (10, 26), (200, 203), (50, 106)]
    assert document["worst_case_seconds"] == 2 * (100 + 200 + 3 + 60 + 7) + 5
    assert explained(f"SafeHorovod(timeouts=Timeouts({timeouts}, total=60))")["worst_case_seconds"] == 68
    assert explained("SafeHorovod(report_only=True)")["worst_case_seconds"] is None


SHM = "V1Container(name='primary', volume_mounts=[V1VolumeMount(name='shm', mount_path='/dev/shm')])"


@pytest.mark.parametrize(
    ("config", "variables", "words"),
    [
        ("ElasticTorch(nproc_per_node=8), limits=Resources(gpu='4')", {}, "ranks would have to share one"),
        ("ElasticTorch(), requests=Resources(gpu='4'), pod_template=PodTemplate()", {}, "no rank of their own"),
        ("HorovodJob(worker=Worker(replicas=2, limits=Resources(gpu='4')), slots=2)", {}, "slots is 2"),
        ("HorovodJob(worker=Worker(replicas=2), slots=2), limits=Resources(gpu='2')", {}, "sit idle"),
        ("SafeHorovod(nproc_per_node='auto')", {}, "asks for no GPU"),
        ("ElasticTorch(), requests=Resources(gpu='2'), limits=Resources(gpu='1')", {}, "Kubernetes refuses"),
        ("ElasticTorch(), timeout=600", {}, "before startup (1800 s), collective (1800 s), idle (1800 s) would"),
        ("ElasticTorch(timeouts=Timeouts(total=7200)), timeout=7200", {}, "before total (7200 s) would"),
        (
            "SafeHorovod(nnodes=2, run_policy=RunPolicy(active_deadline_seconds=60))",
            {},
            "active_deadline_seconds (60 s)",
        ),
        ("ElasticTorch()", {"TIMEOUT_SHUTDOWN": "2m"}, "grace period (30 s) is shorter"),
        (
            "ElasticTorch(), pod_template=PodTemplate(pod_spec=V1PodSpec(containers=[], "
            "termination_grace_period_seconds=0))",
            {},
            "grace period (0 s) is shorter",
        ),
        (f"ElasticTorch(), shared_memory=True, pod_template=PodTemplate(V1PodSpec(containers=[{SHM}]))", {}, "twice"),
        ("SafeHorovod(nnodes=2, run_policy=RunPolicy(CleanPodPolicy.NONE))", {}, "keeps its GPUs"),
        ("HorovodJob(worker=Worker(replicas=1, restart_policy=RestartPolicy.NEVER))", {}, "worker.restart_policy"),
        ("ElasticTorch()", {"CACH_DIR": "/cache"}, "Did you mean FLYTE_MULTIGPU_CACHE_DIR?"),
    ],
)
def test_warnings(explained, config, variables, words):
    (warning,) = explained(config, **variables)["warnings"]
    assert words in warning


@pytest.mark.parametrize(
    "config",
    [
        "ElasticTorch(nproc_per_node=8)",
        "Guarded(), limits=Resources(gpu='8')",
        "ElasticTorch(nproc_per_node='auto'), limits=Resources(gpu='8')",
        "ElasticTorch(timeouts=Timeouts(total=500)), timeout=600",
        "ElasticTorch(timeouts=Timeouts(shutdown=300)), container_image='{{.image.gpu.fqn}}:1'",
    ],
)
def test_a_sound_task_passes_strict(invoke, config):
    result = invoke(config, "--strict")
    assert (result.exit_code, result.stdout.splitlines()[-1]) == (0, "No warnings.")


def test_strict_fails_on_a_warning(invoke):
    assert invoke("ElasticTorch(), timeout=60", "--strict").exit_code == 1


def test_mistakes_get_one_clear_error(invoke, tmp_path):
    (tmp_path / "other.yaml").write_text("kind: Pod")
    (tmp_path / "tab.yaml").write_text("kind: PodTemplate\ntemplate:\n\tspec: {}\n")
    (tmp_path / "binary.yaml").write_bytes(b"kind: \xff")
    outcomes = {
        "has no 'trian'. Choose from: train.": invoke("ElasticTorch()", task="trian"),
        "plain is not a task with a config of this package": invoke("ElasticTorch()", task="plain"),
        "at line 12: ValueError: nnodes must be": invoke("ElasticTorch(nnodes=0)"),
        "install it, or import it inside the task": invoke("__import__('not_installed')"),
        "SetupError: FLYTE_MULTIGPU_TIMEOUT_HANG": invoke("ElasticTorch()", TIMEOUT_HANG="soon"),
        r"line 3, column 1: found character '\t'": invoke("ElasticTorch()", "--pod-template", tmp_path / "tab.yaml"),
        "invalid start byte": invoke("ElasticTorch()", "--pod-template", tmp_path / "binary.yaml"),
        "exactly one PodTemplate": invoke("ElasticTorch()", "--pod-template", tmp_path / "other.yaml"),
    }
    for words, result in outcomes.items():
        assert isinstance(result.exception, SystemExit) and words in result.output, result.output


def test_no_task_overrides_the_forced_report_only(explained):
    document = explained("ElasticTorch(report_only=False)", FORCE_REPORT_ONLY="true")
    source = "FLYTE_MULTIGPU_FORCE_REPORT_ONLY in this shell, over any task"
    assert settings_of(document)["report_only"] == ("True", source)

    def in_force(chosen, forced):
        return resolve(ElasticTorch(report_only=chosen).request(), {"FLYTE_MULTIGPU_FORCE_REPORT_ONLY": forced})

    assert [in_force(chosen, "1").report_only for chosen in (None, False, True)] == [True, True, True]
    assert [in_force(chosen, "0").report_only for chosen in (None, False, True)] == [False, False, True]
    with pytest.raises(SettingError, match="FORCE_REPORT_ONLY"):
        in_force(None, "maybe")


LAPTOP = """
import os, signal, sys
import flytekit, kubernetes.client

# flytekit's own dependencies look at sys.platform, so only what comes after them is denied.
for name in ("torch", "horovod", "pynvml", "psutil", "fcntl", "resource", "pwd", "grp", "termios"):
    sys.modules[name] = None
del os.fork, os.getuid, os.killpg, signal.SIGKILL, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP

from flytekit.clis.sdk_in_container.pyflyte import main as pyflyte
from flytekitplugins.multigpu.cli import main

pyflyte(["--pkgs", "laptop", "package", "--fast", "--image", "image:1"], standalone_mode=False)
main(["explain", "laptop.py", "train"])
"""


@pytest.mark.slow
def test_explain_and_registration_work_as_on_a_laptop(tmp_path):
    others = "".join(
        f"\n@task(task_config={config})\ndef other_{number}() -> None:\n    pass\n"
        for number, config in enumerate(["ElasticTorch(nnodes=2)", "HorovodJob(num_workers=2)", "Guarded()"])
    )
    image = f"\nmultigpu_image({GIT!r}, defaults={{'CACHE_DIR': '/cache'}})\n"
    (tmp_path / "laptop.py").write_text(MODULE.format("SafeHorovod(nnodes=2)") + others + image)
    env = {**os.environ, "HOME": str(tmp_path)}
    run = subprocess.run([sys.executable, "-c", LAPTOP], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "laptop.train: SafeHorovod, as a PyTorchJob" in run.stdout
    assert (tmp_path / "flyte-package.tgz").is_file()

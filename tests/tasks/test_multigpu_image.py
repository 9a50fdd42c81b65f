"""What flytekit's builder makes of `multigpu_image`. real/test_image_steps.py runs the steps."""

import re
from datetime import timedelta
from pathlib import Path

import pytest
from flytekit.image_spec.default_builder import create_docker_context

from flytekitplugins.multigpu import multigpu_image
from flytekitplugins.multigpu.tasks import image

ROOT = Path(__file__).parents[2]
GIT = "git+https://example.invalid/multigpu.git@0123abc"
WHEEL = "dist/flytekitplugins_multigpu-0.1.0-py3-none-any.whl"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("dist").mkdir()
    Path(WHEEL).write_text("one")


def built(spec):
    """The Dockerfile, its requirements, and the commands of its last install step."""
    context = Path("context")
    context.mkdir()
    create_docker_context(spec, context)
    dockerfile = (context / "Dockerfile").read_text()
    commands = re.search(r"target=/usr/bin/uv (.*doctor)$", dockerfile, re.MULTILINE)[1].split(" && ")
    return dockerfile, (context / "requirements_uv.txt").read_text().splitlines(), commands


def test_cuda_and_horovod_from_git():
    spec = multigpu_image(GIT, horovod=True, cuda="12.9", packages=["torchvision"], commands=["make data"])
    dockerfile, requirements, commands = built(spec)
    assert requirements[:3] == ["torch==2.13.0", f"flytekitplugins-multigpu[horovod] @ {GIT}", "torchvision"]
    assert "\nFROM nvidia/cuda:12.9.0-devel-ubuntu24.04\n" in dockerfile
    assert "gcc libc6-dev libibverbs1 ibverbs-providers build-essential cmake git" in dockerfile
    assert "uv pip install --torch-backend cu129 " in dockerfile
    assert re.fullmatch("flyte-multigpu install-horovod .* --require-nccl", commands[0])
    assert commands[-2:] == ["make data", "flyte-multigpu doctor"]


def test_cuda_images_can_run_triton_and_use_rdma():
    needed = {"gcc", "libc6-dev", "libibverbs1", "ibverbs-providers"}
    assert needed <= set(built(multigpu_image(WHEEL))[0].split())
    last_stage = (ROOT / "dev-cluster/real/Dockerfile.cuda").read_text().rpartition("\nFROM ")[2]
    assert {*needed, "python3-dev"} <= set(re.search(r"apt-get install([^&]*)", last_stage)[1].split())


def test_cpu_from_a_wheel_and_a_mirror():
    dockerfile, requirements, commands = built(multigpu_image(WHEEL, cuda=None, pip_index="http://mirror/simple"))
    assert Path("context", WHEEL).is_file()
    assert "apt-get" not in dockerfile and "nvidia/cuda" not in dockerfile
    assert [line for line in requirements if "multigpu" in line] == []
    assert commands == [
        f"uv pip install --torch-backend cpu --index-url=http://mirror/simple '/root/{WHEEL}[torch]' torch==2.13.0",
        "flyte-multigpu doctor",
    ]


def test_defaults_become_variables_that_a_dockerfile_can_hold():
    defaults = {
        "timeout_hang": timedelta(minutes=2),
        "FLYTE_MULTIGPU_GUARD": True,
        "HEALTH_CHECKS": ["site:mounts", "site:licence"],
        "LOG_DIR": '/logs/$USER "x"',
    }
    dockerfile, _, commands = built(multigpu_image(GIT, defaults=defaults, env={"TZ": "UTC"}))
    assert (
        "TZ=UTC FLYTE_MULTIGPU_TIMEOUT_HANG=120.0 FLYTE_MULTIGPU_GUARD=True "
        r'FLYTE_MULTIGPU_HEALTH_CHECKS=site:mounts,site:licence FLYTE_MULTIGPU_LOG_DIR="/logs/\$USER \"x\""'
    ) in dockerfile
    assert "-u FLYTE_MULTIGPU_HEALTH_CHECKS" in commands[-1]


def test_a_new_wheel_gives_a_new_tag_and_a_pod_needs_no_wheel(monkeypatch):
    first = multigpu_image(WHEEL)
    first_tag = first.tag
    Path(WHEEL).write_text("two")
    assert multigpu_image(WHEEL).tag != first_tag
    Path(WHEEL).unlink()
    monkeypatch.setenv("FLYTE_INTERNAL_EXECUTION_ID", "f123")
    assert multigpu_image(WHEEL).id == first.id


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"plugin": "flytekitplugins-multigpu"}, "on no package index"),
        ({"plugin": "git+https://example.invalid/multigpu.git"}, "must end in @<commit>"),
        ({"plugin": "git+ssh://git@example.invalid/multigpu.git@main"}, "a branch would leave it stale"),
        ({"plugin": "git+https://hunter2@example.invalid/multigpu.git@0123abc"}, "holds credentials"),
        ({"plugin": "/tmp/plugin.whl"}, "only relative paths"),
        ({"plugin": "dist/other.whl"}, "There is no dist/other.whl"),
        ({"torch": ">=2.4"}, "one version"),
        ({"torch": "2.7.1"}, "2.8 or later"),
        ({"cuda": True}, "cuda must be a version"),
        ({"packages": ["torch>=2"]}, "give its version as torch="),
        ({"packages": "numpy"}, "list of strings"),
        ({"builder": "envd"}, "default builder"),
        ({"requirements": "uv.lock"}, "lock file"),
        ({"defaults": {"HANG_TIMEOUT": 60}}, "Did you mean FLYTE_MULTIGPU_TIMEOUT_HANG"),
        ({"defaults": {"TIMEOUT_HANG": "soon"}}, "not a duration"),
        ({"defaults": {"CACHE_MAX_SIZE": "big"}}, "not a size"),
        ({"defaults": {"LOG_DIR": "a\nb"}}, "one line"),
        ({"env": {"FLYTE_MULTIGPU_MAX_RESTARTS": "-1"}}, "not a count"),
        ({"defaults": {"GUARD": 1}, "env": {"FLYTE_MULTIGPU_GUARD": "0"}}, "both defaults and env"),
    ],
)
def test_what_cannot_give_a_working_image_is_refused(arguments, words):
    with pytest.raises(ValueError, match=re.escape(words)) as refusal:
        multigpu_image(**{"plugin": GIT, **arguments})
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(("kind", "backend"), [("cpu", "cpu"), ("cuda", "cu" + image.DEFAULT_CUDA.replace(".", ""))])
def test_the_dockerfiles_pin_the_same_versions(kind, backend):
    lines = (ROOT / "dev-cluster" / "real" / f"Dockerfile.{kind}").read_text().splitlines()
    pins = {
        f"FROM astral/uv:{image.UV_VERSION} AS uv",
        f"ARG TORCH={image.DEFAULT_TORCH}",
        f"ARG TORCH_BACKEND={backend}",
    }
    assert pins <= set(lines)
    assert lines[-3:] == ["USER 10001", "WORKDIR /root", "RUN flyte-multigpu doctor"]
    assert f"uv=={image.UV_VERSION}" in (ROOT / "Makefile").read_text()

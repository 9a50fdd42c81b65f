"""The images' install steps, in empty environments and without Docker.

The Dockerfile is followed instruction by instruction, with its paths moved under a temporary directory. Left out are
the base image and the steps that would change this machine: packages from apt, and users. Horovod comes from the wheel
cache that `make` has filled.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from flytekit.image_spec.default_builder import create_docker_context

from flytekitplugins.multigpu import multigpu_image
from flytekitplugins.multigpu.horovod_build.install import default_cache_dir
from flytekitplugins.multigpu.tasks.image import DEFAULT_TORCH

ROOT = Path(__file__).parents[3]
IMAGE_PATHS = re.compile(r"(?<![\w./-])(/src|/opt/venv|/opt/micromamba|/root|/tmp/horovod-wheels)\b")
INSTALL_STEP = re.compile(r"uv pip install|install\.sh|flyte-multigpu")


@pytest.fixture(scope="module")
def torch_index(tmp_path_factory):
    """Stands in for PyTorch's index, which many networks block. Without a CPU wheel on disk, torch is PyPI's."""
    links = Path(os.environ.get("PIP_FIND_LINKS", "/nonexistent"))
    index = tmp_path_factory.mktemp("index")
    if found := next(links.glob(f"torch-{DEFAULT_TORCH}+cpu-*.whl"), None):
        (index / "torch").mkdir()
        (index / "torch" / "index.html").write_text(f'<a href="{found.as_uri()}">{found.name}</a>')
    return index


class Build:
    def __init__(self, root, tools):
        self.root = root
        (programs := root / "bin").mkdir()
        (programs / "uv").symlink_to(tools / "uv")
        (programs / "python3").symlink_to(Path(sys.executable).resolve())
        for cache in (root / "tmp" / "horovod-wheels", root / ".cache" / "flyte-multigpu"):
            shutil.copytree(default_cache_dir(), cache)
        network = {name: value for name, value in os.environ.items() if re.match(r"(?i)SSL_|UV_|\w+_proxy", name)}
        self.env = {**network, "HOME": str(root), "PATH": f"{programs}:/usr/bin:/bin"}
        # These only save time. The second build links what the first has unpacked.
        self.faster = {"UV_COMPILE_BYTECODE": "0", "UV_LINK_MODE": "hardlink", "UV_CACHE_DIR": f"{root.parent}/uv"}

    def follow(self, dockerfile, context, **arguments):
        """Returns the last step's output."""
        output = ""
        for line in dockerfile.read_text().replace("\\\n", " ").splitlines():
            instruction, _, rest = line.partition(" ")
            rest = re.sub(r"--(mount|chown)=\S+|UV_COMPILE_BYTECODE=1", "", rest)
            rest = IMAGE_PATHS.sub(lambda path: f"{self.root}{path[0]}", rest)
            if instruction in ("ARG", "ENV"):
                for name, _, value in (word.partition("=") for word in shlex.split(rest)):
                    value = re.sub(r"\$(\w+)", lambda found: self.env.get(found[1], ""), value)
                    self.env[name] = arguments.get(name) or value
            elif instruction == "COPY" and "--from" not in rest:
                *sources, target = rest.split()
                Path(target).mkdir(parents=True, exist_ok=True)
                for source in (context / name for name in sources):
                    shutil.copytree(source, target, dirs_exist_ok=True) if source.is_dir() else shutil.copy(
                        source, target
                    )
            elif instruction == "RUN" and INSTALL_STEP.search(rest):
                output = self.run(rest, context)
        return output

    def run(self, command, directory):
        env = {**self.env, **self.faster, "AWS_EC2_METADATA_DISABLED": "true"}
        result = subprocess.run(command, shell=True, cwd=directory, env=env, capture_output=True, text=True)
        assert result.returncode == 0, f"{command}\n{result.stdout}{result.stderr}"
        return result.stdout


@pytest.fixture
def build(tmp_path, tools):
    return Build(tmp_path, tools)


def test_the_cpu_dockerfile(build, torch_index):
    doctor = build.follow(ROOT / "dev-cluster" / "real" / "Dockerfile.cpu", ROOT, TORCH_INDEX=torch_index.as_uri())
    assert re.search(r"horovod +pass", doctor), doctor
    output = build.run(f"python {ROOT}/tests/support/installed_job.py 1", build.root)
    assert output.splitlines()[-1].startswith(f"2 ranks with {build.root}/opt/venv/")


def test_the_image_spec(build, torch_index, wheel, monkeypatch):
    monkeypatch.chdir(wheel.parent.parent)
    defaults = {"TIMEOUT_HANG": "2 min", "HEALTH_CHECKS": "site:only_in_a_pod"}
    plugin = wheel.relative_to(Path.cwd())
    spec = multigpu_image(plugin, cuda=None, horovod=True, torch_index=torch_index.as_uri(), defaults=defaults)
    (context := build.root / "context").mkdir()
    create_docker_context(spec, context)
    venv.create(build.root / "opt/micromamba/envs/runtime")  # In place of micromamba's Python.
    doctor = build.follow(context / "Dockerfile", context)
    assert re.search(r"horovod +pass", doctor), doctor
    assert build.env["FLYTE_MULTIGPU_TIMEOUT_HANG"] == "2 min"
    version = f"{DEFAULT_TORCH}+cpu" if (torch_index / "torch").exists() else DEFAULT_TORCH
    assert list((build.root / "opt/micromamba").glob(f"envs/runtime/lib/*/*/torch-{version}.dist-info"))

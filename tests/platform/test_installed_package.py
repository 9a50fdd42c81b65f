"""The package as a user installs it, outside the checkout."""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

INSTALLED_JOB = Path(__file__).parents[1] / "support" / "installed_job.py"
USER_CODE = """
from flytekitplugins.multigpu import SafeHorovod, Timeouts, multigpu_image

SafeHorovod(nnodes=2, timeouts=Timeouts(hang=60))
Timeouts(hang=[60])
multigpu_image("dist/plugin.whl", horovod="yes")
"""


def install(requirement, directory):
    """An environment that holds only the plugin. Returns its interpreter and its site-packages."""
    venv.create(directory)
    packages = Path(sysconfig.get_path("purelib", vars={"base": directory}))
    borrow_dependencies(packages)
    python = directory / "bin" / "python"
    options = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed", "--no-compile"]
    subprocess.run([python, "-m", "pip", "install", *options, requirement], check=True, cwd=directory)
    return python, packages


def borrow_dependencies(packages):
    # Python reads no .pth file in a directory that is added this way, so the editable install stays out of sight.
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))


@pytest.mark.parametrize("source", ["wheel", "git_url"])
@pytest.mark.exhaustive(except_for=["wheel"])
@pytest.mark.slow
def test_it_runs_the_main_job(source, request, tmp_path):
    python, packages = install(request.getfixturevalue(source), tmp_path / "env")
    job = subprocess.run([python, INSTALLED_JOB, "1"], cwd=tmp_path, capture_output=True, text=True)
    assert job.stdout.splitlines()[-1:] == [f"2 ranks with {packages}/flytekitplugins/multigpu/__init__.py"], job.stderr


def test_mypy_sees_its_types(wheel, tmp_path):
    python, packages = install(wheel, tmp_path / "env")
    (packages / "dependencies.pth").unlink()  # Or mypy would read all of torch.
    (tmp_path / "user.py").write_text(USER_CODE)
    command = [sys.executable, "-m", "mypy", "--python-executable", python, "--config-file=", "user.py"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    errors = [line for line in output.splitlines() if ": error:" in line]
    assert [(line.split(":")[1], line.split()[-1]) for line in errors] == [("5", "[arg-type]"), ("6", "[arg-type]")]

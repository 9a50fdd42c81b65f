import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

# These need the programs that `make test-platform` installs.
collect_ignore = [] if "PLATFORM_TOOLS" in os.environ else ["real"]


@pytest.fixture(scope="session")
def source_copy(tmp_path_factory):
    """What a build needs. Building in the checkout itself would leave files there."""
    copy = tmp_path_factory.mktemp("source")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    shutil.copytree(ROOT / "plugins", copy / "plugins", ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"))
    return copy


@pytest.fixture(scope="session")
def git_url(source_copy):
    git = ["git", "-C", source_copy, "-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    for step in (["init", "--quiet"], ["add", "."], ["commit", "--quiet", "--no-gpg-sign", "--message", "Release"]):
        subprocess.run([*git, *step], check=True)
    return f"git+file://{source_copy}@{subprocess.check_output([*git, 'rev-parse', 'HEAD'], text=True).strip()}"


@pytest.fixture(scope="session")
def wheel(source_copy, git_url, tmp_path_factory):
    """After `git_url`, so that the build's leavings are not committed."""
    directory = tmp_path_factory.mktemp("dist")
    options = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--wheel-dir", directory]
    subprocess.run([sys.executable, "-m", "pip", "wheel", *options, source_copy], check=True)
    (built,) = directory.glob("*.whl")
    return built

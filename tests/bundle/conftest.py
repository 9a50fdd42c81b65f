import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from flytekitplugins.multigpu.bundle import VARIABLES


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    for name in VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("FLYTE_MULTIGPU_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


@pytest.fixture
def public(monkeypatch):
    """A directory that a second user can reach, with the cache in it."""
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o777)
        Path(name, "cache").mkdir()
        Path(name, "cache").chmod(0o1777)
        monkeypatch.setenv("FLYTE_MULTIGPU_CACHE_DIR", f"{name}/cache")
        yield Path(name)


@pytest.fixture
def small_disk(tmp_path):
    path = tmp_path / "small-disk"
    path.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", path], capture_output=True).returncode:
        pytest.skip("needs the right to mount a tmpfs")
    yield path
    subprocess.run(["umount", path], check=True)

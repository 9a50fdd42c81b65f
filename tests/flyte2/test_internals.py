"""Runs the tests that import Flyte 2's SDK, in a process of their own.

The import starts a thread and takes over fsspec's `s3`, which the tests of Flyte 1 must not meet.
"""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import flytekitplugins.multigpu as plugin


@pytest.mark.parametrize("names", ["assumptions", "directories declarations"])
def test_with_the_sdk(names, tmp_path):
    files = [Path(__file__).with_name(f"sdk_{name}.py") for name in names.split()]
    options = ["-q", "--noconftest", "-p", "no:cacheprovider", "--basetemp", tmp_path / "inner"]
    assert subprocess.run([sys.executable, "-m", "pytest", *options, *files]).returncode == 0


def test_one_module_imports_the_private_names():
    root, private = Path(plugin.__file__).parent, re.compile(r"\bflyte(\.\w+)*(\.| import .*\b)_[a-z]")
    users = [str(file.relative_to(root)) for file in root.rglob("*.py") if private.search(file.read_text())]
    assert users == ["adapters/flyte2/internals.py"]

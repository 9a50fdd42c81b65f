"""`make test-gpu` where there is no GPU."""

import os
import subprocess
from pathlib import Path


def test_without_a_gpu_it_says_so_and_fails_before_it_installs_anything():
    environ = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "MAKEFLAGS": ""}
    result = subprocess.run(["make", "test-gpu"], cwd=Path(__file__).parents[2], env=environ, capture_output=True)
    assert result.returncode != 0 and b"No test was run. They need an NVIDIA GPU, and " in result.stderr
    assert b"Installing" not in result.stdout

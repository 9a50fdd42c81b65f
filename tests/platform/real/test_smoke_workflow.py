"""The sandbox's smoke workflow, with the same command, on the local stand-in."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

from harness import needs_root

DEV_CLUSTER = Path(__file__).parents[3] / "dev-cluster"


@needs_root
def test_every_task_type_works(minio, tmp_path):
    environment = {
        **os.environ,
        "VIRTUAL_ENV": sys.prefix,
        "DEV_CLUSTER_STATE": str(tmp_path),
        "FLYTECTL_CONFIG": str(tmp_path / "config.yaml"),
        **minio.environment(),
    }

    def run(*command):
        return subprocess.run(command, cwd=DEV_CLUSTER / "real", env=environment, capture_output=True, text=True)

    started = run(DEV_CLUSTER / "dev-cluster", "up", "--s3-endpoint", minio.url)
    assert started.returncode == 0, started.stderr
    try:
        options = ["--remote", "--wait", "--poll-interval", "1", "--image", "localhost:30000/flyte-multigpu:1"]
        smoke = run(Path(sysconfig.get_path("scripts"), "pyflyte"), "run", *options, "smoke.py", "smoke")
        logs = run(DEV_CLUSTER / "dev-cluster", "logs").stdout
    finally:
        run(DEV_CLUSTER / "dev-cluster", "down")
    assert smoke.returncode == 0, smoke.stdout + smoke.stderr + logs
    assert logs.count("Round 0: starting a world of") == 4

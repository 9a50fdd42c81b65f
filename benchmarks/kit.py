"""Gives the benchmarks the tests' kit and the dev-cluster, which no install holds, and keeps their traffic local."""

import os
import site
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

os.environ.update(AWS_EC2_METADATA_DISABLED="true", HF_HUB_DISABLE_TELEMETRY="1")
os.environ.setdefault("PLATFORM_TOOLS", str(ROOT / ".venv/platform-tools/bin"))
for _folder in ("dev-cluster", "tests/support", "tests", "examples"):
    site.addsitedir(str(ROOT / _folder))

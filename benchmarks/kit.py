"""Gives the benchmarks the tests' kit and the dev-cluster, which no install holds, and keeps their traffic local."""

import os
import site
from pathlib import Path

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
for _folder in ("dev-cluster", "tests/support", "tests", "examples"):
    site.addsitedir(str(Path(__file__).resolve().parents[1] / _folder))

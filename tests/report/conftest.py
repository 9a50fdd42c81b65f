import json
from pathlib import Path

import jsonschema
import pytest

SCHEMA = json.loads((Path(__file__).parents[2] / "docs/report.schema.json").read_text())


@pytest.fixture
def stored():
    """A finished job's report, checked against the published schema, and its deck."""

    def read(job):
        prefix = job.run.execution.attempts[-1].output_prefix
        report = job.report()
        jsonschema.validate(report, SCHEMA)
        assert "The report may have gaps" not in job.logs()
        return report, job.cluster.read(f"{prefix}/deck.html").decode()

    return read

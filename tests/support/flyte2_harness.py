"""`harness`, for Flyte 2: the same calls run a test's function through that SDK's serialization and entry point."""

import inspect
import os
import pickle
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path
from typing import NamedTuple

import cloudpickle
import pytest

from harness import Job, Jobs, imports_of

_NO_TELEMETRY = {"DO_NOT_TRACK": "1", "FLYTE_DISABLE_TELEMETRY": "1"}


def on(*versions):
    """Runs a test with `jobs` on each of "flyte1" and "flyte2" that is given."""
    return pytest.mark.parametrize("jobs", versions, indirect=True)


class Task(NamedTuple):
    file: Path
    name: str


class Flyte2Job(Job):
    """Its attempts are launches: that of a system retry has the number and the prefix of the one before."""

    def result(self):
        """The task's value, which must be made of numbers, strings or booleans."""
        outcome = self.outcome()
        assert outcome.succeeded, outcome.error.message
        assert self.files() == {"outputs.pb"}
        primitives = {each.name: each.value.scalar.primitive for each in outcome.outputs.literals}
        values = {name: getattr(value, value.WhichOneof("value")) for name, value in primitives.items()}
        return next(iter(values.values())) if len(values) == 1 else values

    def reports(self):
        launches = self.run.execution.attempts
        return list(map(self.report, {each.number: at for at, each in enumerate(launches)}.values()))


class Flyte2Jobs(Jobs):
    def define(self, function, config, *, helpers=(), preamble="", files=None, environment=None, **task_options):
        """`environment` holds further arguments of the TaskEnvironment, and `task_options` those of `env.task`."""
        code = self._code_folder(files)
        settings = cloudpickle.dumps({"image": "example/image:1", "plugin_config": config, **(environment or {})})
        source = [
            "import pickle, flyte",
            imports_of(function),
            *(textwrap.dedent(inspect.getsource(helper)) for helper in helpers),
            preamble,
            f"env = flyte.TaskEnvironment('tests', **pickle.loads({settings!r}))",
            f"@env.task(**pickle.loads({cloudpickle.dumps(task_options)!r}))",
            textwrap.dedent(inspect.getsource(function)),
        ]
        (file := code / f"{code.name}.py").write_text("\n".join(source))
        return Task(file, function.__name__), code

    def launch(self, task, bundle_uri, inputs=None, *, env=None, plans=None, destination="."):
        from flyteidl2.core.tasks_pb2 import TaskTemplate
        from flyteidl2.task.common_pb2 import Inputs

        program = Path(__file__).with_name("flyte2_registration.py")
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, program, *task, bundle_uri or "", destination, folder]
            variables = {**os.environ, **_NO_TELEMETRY}
            subprocess.run(command, input=pickle.dumps(inputs or {}), cwd=task.file.parent, env=variables, check=True)
            template = TaskTemplate.FromString(Path(folder, "template.pb").read_bytes())
            literals = Inputs.FromString(Path(folder, "inputs.pb").read_bytes())
        run = self.cluster.start_on_flyte2(template, literals, self._environment(env), plans)
        self._jobs.append(job := Flyte2Job(self.cluster, task, run, bundle_uri))
        return job

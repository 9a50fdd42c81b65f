"""Runs a function that a test defines as a real, fast-registered task on the dev-cluster.

The function's source becomes a module of its own, with the test file's imports. So it may use those, but no other
name from around it: give it values as inputs.
"""

import ast
import fnmatch
import functools
import inspect
import json
import os
import shutil
import textwrap
import uuid
from pathlib import Path

import cloudpickle
import pytest
from flytekit import FlyteContextManager
from flytekit.core.type_engine import TypeEngine
from flytekit.models.literals import LiteralMap

from devcluster import Cluster
from devcluster.cluster import can_isolate
from devcluster.waiting import wait_until
from registration import import_task, pack, serialize

needs_root = pytest.mark.skipif(not can_isolate(), reason="isolated pods need root, with the right to make namespaces")
_TEST_ONLY_IMPORTS = (
    "pytest",
    "harness",
    "flyte2_harness",
    "devcluster",
    "hypothesis",
    "faulty_store",
    "kit",
    "checkpoint_kit",
    "registration",
)
# What an agent, a rank or the bundle cache makes in TMPDIR for its own use. The logs and the cache's entries may stay.
_TEMPORARY = ("flyte-multigpu-" + 8 * "[!-]", "flyte-multigpu-bundles-*/*.lock", "flyte-multigpu-bundles-*/*.partial")
_LIBRARIES_SHARED_MEMORY = ("torch_*", "nccl-*", _TEMPORARY[0])


@functools.cache
def imports_of(function):
    statements = ast.parse(Path(function.__code__.co_filename).read_text()).body
    imports = [ast.unparse(node) for node in statements if isinstance(node, ast.Import | ast.ImportFrom)]
    return "\n".join(line for line in imports if not line.split()[1].startswith(_TEST_ONLY_IMPORTS))


class Job:
    """One execution. `run` is the dev-cluster's handle on it."""

    def __init__(self, cluster, task, run, bundle_uri):
        self.cluster, self.task, self.run, self.bundle_uri = cluster, task, run, bundle_uri
        self.pod, self.logs, self.suspend, self.resume = run.pod, run.logs, run.suspend, run.resume

    def wait_for_log(self, text, count=1, timeout=120):
        """Until the pods together have logged `text` that many times."""

        def seen():
            over = self.run.outcome is not None
            if (found := self.logs().count(text) >= count) or not over:
                return found or None
            raise AssertionError(f"The job ended without logging {text!r}: {self.run.outcome.error}\n{self.logs()}")

        wait_until(seen, timeout, lambda: f"no pod has logged {text!r}.\n{self.logs()}")

    def outcome(self, timeout=180):
        outcome = self.run.wait(timeout)
        print(self.logs())
        return outcome

    def result(self):
        """The task's value. Fails the test unless the task succeeded."""
        outcome = self.outcome()
        assert outcome.succeeded, outcome.error.message
        assert self.files() == {"outputs.pb"} or "futures.pb" in self.files(0)
        types = self.task.python_interface.outputs
        context = FlyteContextManager.current_context()
        values = TypeEngine.literal_map_to_kwargs(
            context, LiteralMap.from_flyte_idl(outcome.outputs), types or None, {}
        )
        return next(iter(values.values())) if len(values) == 1 else values

    def error(self):
        """The task's error. Fails the test unless the task failed, with one error and no outputs."""
        outcome = self.outcome()
        assert not outcome.succeeded
        print(outcome.error.code, outcome.error.message)
        assert self.files() == {"error.pb"}
        return outcome.error

    def files(self, attempt=-1):
        """Those of an attempt's files from which Flyte reads its result."""
        prefix = self.run.execution.attempts[attempt].output_prefix
        names = {uri.rpartition("/")[2] for uri in self.cluster.list(prefix)}
        return {name for name in names if name in ("outputs.pb", "futures.pb") or name.startswith("error")}

    def report(self, attempt=-1):
        """The report that an attempt has stored at its end."""
        prefix = self.run.execution.attempts[attempt].output_prefix
        return json.loads(self.cluster.read(f"{prefix}/multigpu-report.json"))

    def reports(self):
        return list(map(self.report, range(len(self.run.execution.attempts))))

    def rounds(self):
        """Of all attempts."""
        return [each for report in self.reports() for each in report["rounds"]]

    def restarts(self):
        """The cause of each restart in place, in all attempts."""
        return [each["cause"] for report in self.reports() for each in report["rounds"][:-1]]

    def pods(self):
        return [pod for attempt in self.run.execution.attempts for pod in attempt.all_pods]

    def assert_nothing_left(self):
        """The agents did their own cleaning up, and did not leave it to the container runtime."""
        assert [pod.orphans for pod in self.pods() if pod.orphans and 137 not in pod.exit_codes] == []
        assert [pod.processes() for pod in self.pods() if pod.processes()] == []
        assert self.left_behind() == []

    def left_behind(self):
        """What is left of the agents that have ended by themselves. A port or a held lock needs a process."""
        left = []
        for pod in self.pods():
            is_agent = "flyte-multigpu" in (*pod.spec.command, *pod.spec.args)
            if is_agent and pod.ended.is_set() and not pod.lost and set(pod.exit_codes) <= {0, 1, 143}:
                files = [path for pattern in _TEMPORARY for path in pod.tmp.glob(pattern)]
                memory = [n for each in _LIBRARIES_SHARED_MEMORY for n in fnmatch.filter(pod.shared_memory_left, each)]
                left += [f"{pod.name} left {each}" for each in (*pod.orphans, *files, *memory)]
        return left


class Jobs:
    def __init__(self, directory):
        self._directory = directory
        self._cluster = None
        self._jobs = []
        self.left_behind = []
        """By all jobs, as `close` found it."""
        self.own_commands = []
        """What the test itself has left running in a pod, and no agent may end."""
        self.cluster_options = {"system_retries": 0}
        """Change these before the first job. Without system retries, a test sees the first attempt's error."""
        self.shared = directory / "shared"
        """What `toolkit.shared` points into."""
        self.shared.mkdir()
        self.shared.chmod(0o777)

    @property
    def cluster(self):
        self._cluster = self._cluster or Cluster(self._directory / "cluster", **self.cluster_options)
        return self._cluster

    def close(self):
        cluster, self._cluster = self._cluster, None
        jobs, self._jobs = self._jobs, []
        left = [each for job in jobs for each in job.left_behind()]
        self.left_behind += [each for each in left if not each.endswith(tuple(self.own_commands))]
        if cluster:
            cluster.close()

    def define(
        self, function, config, *, helpers=(), preamble="", files=None, decorator="task", returns=None, **task_options
    ):
        """The task, and the directory of its code. `helpers` are further functions and classes for its module."""
        code = self._code_folder(files)
        options = cloudpickle.dumps({"task_config": config, **task_options})
        sources = [textwrap.dedent(inspect.getsource(part)) for part in (*helpers, function)]
        if returns:  # A type that only the preamble defines.
            sources[-1] = sources[-1].replace("):\n", f") -> {returns}:\n", 1)
        sources.insert(-1, preamble)
        sources[-1] = f"@flytekit.{decorator}(**pickle.loads({options!r}))\n{sources[-1]}"
        source = "\n".join(["import pickle, flytekit", imports_of(function), *sources])
        return import_task(code, source, function.__name__), code

    def upload(self, code):
        return self.cluster.upload(pack(code))

    def launch(
        self, task, bundle_uri, inputs=None, *, env=None, plans=None, destination=".", template=None, node_timeout=None
    ):
        """`template` is what was registered, if that is not the task as it is serialized now."""
        context = FlyteContextManager.current_context()
        literals = TypeEngine.dict_to_literal_map(context, inputs or {}, task.python_interface.inputs).to_flyte_idl()
        run = self.cluster.start(
            template or serialize(task, bundle_uri, destination),
            literals,
            env=self._environment(env),
            plans=plans,
            node_timeout=node_timeout,
        )
        self._jobs.append(job := Job(self.cluster, task, run, bundle_uri))
        return job

    def start(self, function, config, inputs=None, *, env=None, plans=None, destination=".", **definition):
        task, code = self.define(function, config, **definition)
        return self.launch(task, self.upload(code), inputs, env=env, plans=plans, destination=destination)

    def _code_folder(self, files):
        code = self._directory / f"job_{uuid.uuid4().hex[:8]}"
        code.mkdir()
        shutil.copy(Path(__file__).with_name("toolkit.py"), code)
        for path, text in (files or {}).items():
            (code / path).parent.mkdir(parents=True, exist_ok=True)
            (code / path).write_text(text)
        return code

    def _environment(self, env):
        # Set this variable to run every test on spawned ranks.
        start_method = {"FLYTE_MULTIGPU_START_METHOD": os.environ.get("FLYTE_MULTIGPU_START_METHOD", "")}
        return {"TEST_SHARED": str(self.shared), **start_method, **(env or {})}

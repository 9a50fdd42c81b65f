"""An execution fails for good on the dev-cluster, and another goes on from the line in its error."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from flyteidl.core.errors_pb2 import ErrorDocument
from flytekit.configuration import Config
from flytekit.remote import FlyteRemote

from checkpoint_kit import World, contents, whole
from devcluster.server.serve import flyte_config, serve
from flytekitplugins.multigpu import Guarded, checkpoints
from harness import needs_root

NAME = "FLYTE_MULTIGPU_RESUME_FROM"
FLOWS = """
import os
from flytekit import task, workflow
from flytekitplugins.multigpu import ElasticTorch, checkpoints

@task(task_config=ElasticTorch())
def train(label: str) -> str:
    if resume := checkpoints.latest():
        return f"{{resume.read_text()}} {{checkpoints.latest_step()}} {{os.environ['WORLD_SIZE']}}"
    path = checkpoints.scratch_dir() / "state"
    path.write_text(label)
    checkpoints.save(path, step=9000)
    return "{start}" if label == "first" else str(1 / 0)

@workflow
def flow() -> tuple[str, str]:
    first = train(label="first")
    second = train(label="second").with_overrides(task_config=ElasticTorch({size}))
    first >> second
    return first, second
"""


def run(program, *words, cwd):
    command, env = [Path(sys.executable).with_name(program), *words], {**os.environ, "VIRTUAL_ENV": sys.prefix}
    subprocess.run(command, cwd=cwd, env=env, check=True, timeout=200)


@needs_root
@pytest.mark.slow
def test_a_workflow_goes_on_and_the_commands_find_it_by_name(jobs, tmp_path, monkeypatch):
    config, project = tmp_path / "config.yaml", tmp_path / "project"
    project.mkdir()
    monkeypatch.setenv("FLYTECTL_CONFIG", str(config))

    def execute(name, *options, **code):
        (project / "flows.py").write_text(FLOWS.format(**code))
        run("pyflyte", "run", "--remote", "--name", name, *options, "flows.py", "flow", cwd=project)
        return remote.wait(remote.fetch_execution(name=name), timeout=200, poll_interval=1, sync_nodes=False)

    def tool(*words, status=0):
        """In a process of its own, since flytekit looks for its config file only once."""
        done = subprocess.run(
            [Path(sys.executable).with_name("flyte-multigpu"), *words], capture_output=True, text=True
        )
        assert done.returncode == status, done.stderr
        return done.stderr if status else done.stdout

    with serve(jobs.cluster) as endpoint:
        config.write_text(flyte_config(jobs.cluster, endpoint))
        remote = FlyteRemote(Config.auto(str(config)), "flytesnacks", "development")
        error = execute("broken", start="began", size="nnodes=2").closure.error.message
        line = error.splitlines()[-1]
        assert "ZeroDivisionError" in error.splitlines()[0] and line.startswith(f"{NAME}=/")
        folder = line.partition("=")[2]
        stored = jobs.cluster.list(folder)

        mended = execute("mended", "--env", line, start="began anew", size="nproc_per_node=1")
        assert dict(mended.outputs) == {"o0": "began anew", "o1": "second 9000 1"}
        assert jobs.cluster.list(folder) == stored
        logs = "".join(pod.log() for pod in jobs.cluster.platform.pods)
        assert logs.count("as node n1 of the workflow, and this is node n0") == 1

        first, second = json.loads(tool("checkpoints", "list", "mended", "--json"))
        assert [(group["task"], group["node"]) for group in (first, second)] == [
            ("flows.train", n) for n in ("n0", "n1")
        ]
        assert [(row["step"], row["ranks"], row["address"]) for row in second["checkpoints"]] == [(9000, 2, folder)]
        tool("checkpoints", "fetch", "broken", str(project / "copy"), "--node", "n1")
        assert (project / "copy" / "state").read_text() == "second"
        page = "http://127.0.0.1:1/console/projects/flytesnacks/domains/development/executions/broken?duration=all"
        assert "ZeroDivisionError" in tool("report", page, "--node", "n1")
        assert "Choose one with --node: n0, n1" in tool("report", "broken", status=1)
        assert "no execution of that name in flytesnacks/development" in tool("report", "absent", status=1)


def test_fetch_reads_a_bucket_with_the_settings_of_the_config_file(jobs, tmp_path):
    jobs.cluster_options["storage"] = "s3"
    world, bucket = World(tmp_path / "world"), jobs.cluster.store.base
    world.save(world.pods(), 1)
    for file in filter(Path.is_file, (world.directory / "raw-0").rglob("*")):
        jobs.cluster.write(f"{bucket}/{file.relative_to(world.directory)}", file.read_bytes())
    (tmp_path / "config.yaml").write_text(flyte_config(jobs.cluster, "127.0.0.1:1"))
    address = f"{bucket}/raw-0/_flytecheckpoints-multigpu-v1"
    run("flyte-multigpu", "checkpoints", "fetch", address, "copy", "--config", "config.yaml", cwd=tmp_path)
    assert contents(tmp_path / "copy") == whole(1)


def test_a_save_on_sigterm_is_in_the_error_and_a_wrong_address_starts_no_rank(jobs):
    def train() -> None:
        stop = []
        signal.signal(signal.SIGTERM, lambda *_: stop.append(True))
        print("Training.")
        while not stop:
            time.sleep(0.02)
        time.sleep(1)  # The verdict does not wait for this.
        (path := checkpoints.scratch_dir() / "state").write_text("last")
        checkpoints.save(path, step=1)

    job = jobs.start(train, Guarded())
    job.wait_for_log("Training.")
    job.pod().evict()
    job.outcome()
    stored = jobs.cluster.read(f"{job.run.execution.attempts[0].output_prefix}/error.pb")
    line = ErrorDocument.FromString(stored).error.message.splitlines()[-1]
    assert line.startswith(f"{NAME}=/")

    wrong = jobs.launch(job.task, job.bundle_uri, env={NAME: f"{line}x"})
    error = wrong.error()
    assert (error.code, error.recoverable, "there is no checkpoint at" in error.message) == ("SetupError", False, True)
    assert "Training." not in wrong.logs()

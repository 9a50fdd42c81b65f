"""What b55f36b registered and stored still works. generate.py wrote the fixtures, with that commit's own code."""

import base64
import dataclasses
import gzip
import json
import os
import pickle
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import flytekit
import pytest
from click.testing import CliRunner
from flyteidl.core.tasks_pb2 import TaskTemplate
from google.protobuf.json_format import Parse

import flytekitplugins.multigpu as plugin
from flytekitplugins.multigpu import checkpoints, cli
from flytekitplugins.multigpu.adapters.flyte1.invocation import parse
from flytekitplugins.multigpu.cli import pod
from flytekitplugins.multigpu.coordinator.record import LeadRecord
from flytekitplugins.multigpu.protocol import wire
from flytekitplugins.multigpu.protocol.messages import Verdict
from flytekitplugins.multigpu.settings.job import JobRequest
from registration import settings

HERE = Path(__file__).parent
RELEASE = HERE / "b55f36b"
COMMANDS = json.loads((RELEASE / "commands.json").read_text())


@pytest.fixture
def program(monkeypatch):
    monkeypatch.syspath_prepend(HERE)
    import released_program

    return released_program


def unpickled(name):
    return pickle.loads(gzip.decompress((RELEASE / name).read_bytes()))


def registered(name, bundle_uri):
    text = (RELEASE / f"{name}.template.json").read_text()
    (placeholder,) = [word for word in Parse(text, TaskTemplate()).container.args if word.startswith("s3://bucket/")]
    return Parse(text.replace(placeholder, bundle_uri), TaskTemplate())


def assert_holds(value, stored):
    """Whatever was stored is there, with the same name. Fields may have been added."""
    if isinstance(stored, dict):
        assert value.keys() >= stored.keys()
        for name in stored:
            assert_holds(value[name], stored[name])
    elif isinstance(stored, list):
        for each, stored_each in zip(value, stored, strict=True):
            assert_holds(each, stored_each)
    else:
        assert value == stored


@pytest.mark.parametrize("name", COMMANDS)
def test_a_registered_command_means_what_it_did(name):
    words = [word.replace("{{.outputPrefix}}", "s3://bucket/out") for word in COMMANDS[name]["command"]]
    assert words[:2] == ["flyte-multigpu", "pod"]
    given = pod.command.make_context("pod", words[2:]).params
    job = JobRequest(**{f.name: given[f.name] for f in dataclasses.fields(JobRequest) if f.name in given})
    assert_holds(dataclasses.asdict(job), COMMANDS[name]["means"])
    invocation = parse(given["task_command"])
    assert invocation.output_prefix == "s3://bucket/out"
    assert invocation.task_module == "released_program"
    assert (invocation.fast_execute is None) == name.endswith("code in the image")


@pytest.mark.slow
def test_a_registered_job_runs_and_survives_a_crash(jobs, program):
    (code := jobs.shared / "code").mkdir()
    shutil.copy(program.__file__, code)
    bundle = jobs.upload(code)
    job = jobs.launch(program.survives_a_crash, bundle, {"x": 7}, template=registered("success", bundle))
    assert job.result() == 14
    assert [(cause["code"], cause["rank"]) for cause in job.restarts()] == [("RankCrashed", 1)]


def test_a_task_that_a_notebook_registered_runs(jobs, program):
    bundle, like_it = jobs.cluster.upload(RELEASE / "pkl.gz"), program.fails  # It has the same interface.
    job = jobs.launch(like_it, bundle, {"x": 21}, env={"PYTHONPATH": str(HERE)}, template=registered("pickled", bundle))
    assert job.result() == 42


def test_pickled_tasks_of_every_config_open_whole(program):
    tasks = unpickled("tasks.pkl.gz")
    assert len(tasks) == 9
    for name, task in tasks.items():
        assert_holds(dataclasses.asdict(task.job), COMMANDS[name]["means"])
        # The release took "fork" for "forkserver". What it registered keeps that meaning, and a new request does not.
        since = {"start_method": "fork"} if getattr(task.task_config, "start_method", None) == "fork" else {}
        assert task.task_config.request() == dataclasses.replace(task.job, **since)
        new = flytekit.task(task_config=dataclasses.replace(task.task_config))(task.task_function)
        assert type(new) is type(task)
        assert lacks(task, new) == lacks(task.task_config, new.task_config) == lacks(task.job, new.job) == []
        assert task.get_custom(settings()) == new.get_custom(settings())
        assert task.launcher_command() == new.launcher_command()


def lacks(old, new):
    """Unpickling runs no `__init__`, so an attribute that has been added needs a default on its class."""
    return [name for name in vars(new) if not hasattr(old, name)]


def test_a_notebooks_globals_open():
    *names, section = unpickled("names.pkl.gz")
    functions = [checkpoints.save, checkpoints.latest, checkpoints.scratch_dir, plugin.multigpu_image]
    assert names == [checkpoints, *functions, plugin.JobFailed]
    assert vars(section) == vars(plugin.slow_section("evaluation", 60))
    assert section(lambda: "ran")() == "ran"


@pytest.mark.slow
def test_pickled_callbacks_open_whole():
    lightning, trainer = unpickled("callbacks.pkl.gz")
    for old, new in [(lightning, checkpoints.LightningCallback(5)), (trainer, checkpoints.TrainerCallback())]:
        assert type(old) is type(new)
        assert {name: getattr(old, name) for name in vars(new)} == vars(new)


@pytest.mark.parametrize("attempt", ["success", "failure"])
@pytest.mark.parametrize(("file", "kind"), [("lead.json", LeadRecord), ("verdict.json", Verdict)])
def test_an_attempts_records_open_whole(attempt, file, kind):
    data = (RELEASE / attempt / file).read_bytes()
    assert_holds(json.loads(wire.encode(wire.decode_as(kind, data))), json.loads(data))


@pytest.mark.parametrize(("attempt", "words"), [("success", "RankCrashed"), ("failure", "batch 7 is empty")])
def test_a_report_opens_whole(attempt, words):
    def shown(kind):
        result = CliRunner().invoke(cli.main, ["report", str(RELEASE / attempt), "--format", kind])
        assert result.exit_code == 0, result.output
        return result.stdout

    assert_holds(json.loads(shown("json")), json.loads((RELEASE / attempt / "multigpu-report.json").read_text()))
    assert all(words in shown(kind) for kind in ("text", "html", "jsonl"))


def test_a_cached_bundle_is_used_without_its_archive(tmp_path):
    (cache := tmp_path / f"flyte-multigpu-bundles-v1-uid{os.geteuid()}").mkdir(mode=0o700)
    for file in (RELEASE / "cache").iterdir():
        Path(shutil.copy(file, cache)).chmod(0o600)
    (alias,) = cache.glob("*.alias")
    gone = tmp_path / base64.b32encode(bytes.fromhex(alias.stem[-32:])).decode() / "fast0.tar.gz"
    command = [Path(sysconfig.get_path("scripts"), "flyte-multigpu"), "fast-execute", "--additional-distribution", gone]
    command += ["--dest-dir", tmp_path / "code", "--", sys.executable, "-c", "pass"]
    subprocess.run(command, env={**os.environ, "FLYTE_MULTIGPU_CACHE_DIR": str(tmp_path)}, check=True, cwd=tmp_path)
    assert "def survives_a_crash(" in (tmp_path / "code" / "released_program.py").read_text()

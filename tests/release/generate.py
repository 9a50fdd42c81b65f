"""Writes a release's fixtures with that release's own code. Pods must be isolated, so run it as root.

mkdir /tmp/release && git archive COMMIT plugins | tar -x -C /tmp/release
PYTHONPATH=/tmp/release/plugins:dev-cluster:tests/support python tests/release/generate.py tests/release/COMMIT

Add `registered`, `success` or `failure` to write only that part.
"""

import contextlib
import dataclasses
import gzip
import json
import os
import platform
import re
import shutil
import sys
import tempfile
from pathlib import Path

import cloudpickle
import flytekit
import released_program as program
from flytekit.core.python_auto_container import PickledEntity, PickledEntityMetadata, default_notebook_task_resolver
from google.protobuf.json_format import MessageToDict

import flytekitplugins.multigpu as plugin
from harness import Jobs
from registration import serialize, settings, variables_for_plugin

BUNDLE = "s3://bucket/fast0.tar.gz"
EVERY_OPTION = {
    "timeouts": plugin.Timeouts(600, 60, "5m", "off", 45, 40, 7200),
    "health_checks": [program.dataset_is_mounted],
    "skip_checks": ["disk", "matmul"],
    "max_restarts": 7,
    "report_only": True,
}
POLICY = plugin.RunPolicy(clean_pod_policy=plugin.CleanPodPolicy.ALL, backoff_limit=9)
CONFIGS = {
    "horovod": plugin.SafeHorovod(),
    "horovod-two-pods": plugin.SafeHorovod(nnodes=2),
    "horovod-every-option": plugin.SafeHorovod(
        "2:4", "auto", spares=1, start_method="spawn", run_policy=POLICY, **EVERY_OPTION
    ),
    "torch": plugin.ElasticTorch(nproc_per_node=2),
    "torch-two-pods": plugin.ElasticTorch(nnodes=2),
    "torch-every-option": plugin.ElasticTorch(
        nnodes="2:4", spares=1, start_method="fork", monitor_interval=2, rdzv_configs={"last_call_timeout": 5},
        **EVERY_OPTION,
    ),
    "mpi": plugin.HorovodJob(
        plugin.Worker(replicas=2), plugin.Launcher(restart_policy=plugin.RestartPolicy.NEVER), slots=2
    ),
    "guarded": plugin.Guarded(skip_checks=[], report_only=False),
    "guarded-async": plugin.Guarded(**EVERY_OPTION),
}  # fmt: skip


class ReadersPython:
    """The pickles hold no bytecode, so any Python may open them."""

    def __reduce__(self):
        return platform.python_version, ()


def write_json(file, value):
    file.write_text(json.dumps(value, indent=1, sort_keys=True) + "\n")


def write_pickle(file, value):
    file.write_bytes(gzip.compress(cloudpickle.dumps(value, protocol=4), mtime=0))


def commands_and_pickles(folder):
    commands, tasks = {}, {}
    for name, config in CONFIGS.items():
        task = flytekit.task(task_config=config)(program.doubled if "async" in name else program.times_world_size)
        registered = {name: serialize(task, BUNDLE), f"{name}, code in the image": serialize(task)}
        if name == "horovod":
            registered[f"{name}, mapped"] = serialize(flytekit.map_task(task), BUNDLE)
        for label, template in registered.items():
            container = MessageToDict(template.container if template.HasField("container") else template.k8s_pod)
            container = container.get("podSpec", {}).get("containers", [container])[0]
            words = [*container.get("command", []), *container.get("args", [])]
            commands[label] = {"command": words, "means": dataclasses.asdict(task.job)}
        task.set_resolver(default_notebook_task_resolver)
        # flytekit's own, for workflows. It would be pickled as bytecode, with paths of this machine.
        task.python_interface._output_tuple_class = None
        tasks[name] = task
    (folder / "commands.json").write_text(
        "{\n" + ",\n".join(f"{json.dumps(name)}: {json.dumps(each)}" for name, each in commands.items()) + "\n}\n"
    )
    write_pickle(folder / "tasks.pkl.gz", tasks)
    name = default_notebook_task_resolver.loader_args(settings(), tasks["torch"])[1]
    write_pickle(folder / "pkl.gz", PickledEntity(PickledEntityMetadata(ReadersPython()), {name: tasks["torch"]}))
    write_json(folder / "pickled.template.json", MessageToDict(serialize(tasks["torch"], "s3://bucket/pkl.gz")))
    # What a notebook's task may have among its globals.
    from flytekitplugins.multigpu import checkpoints

    functions = [checkpoints.save, checkpoints.latest, checkpoints.scratch_dir, plugin.multigpu_image, plugin.JobFailed]
    write_pickle(folder / "names.pkl.gz", [checkpoints, *functions, plugin.slow_section("evaluation", 60)])
    write_pickle(folder / "callbacks.pkl.gz", [checkpoints.LightningCallback(5), checkpoints.TrainerCallback()])


def attempt(folder, name, function, config):
    task = flytekit.task(task_config=CONFIGS[config])(function.task_function)
    with tempfile.TemporaryDirectory() as directory, contextlib.closing(Jobs(Path(directory))) as jobs:
        jobs.cluster_options.update(storage="s3", isolate=True)
        (code := jobs.shared / "code").mkdir()
        shutil.copy(program.__file__, code)
        env = variables_for_plugin(Path(plugin.__file__).parents[2], jobs.shared)
        env["FLYTE_MULTIGPU_CACHE_DIR"] = str(cache := jobs.shared / "cache")
        outcome = jobs.launch(task, jobs.upload(code), {"x": 7}, env=env, destination="/root").outcome()
        assert outcome.succeeded == (name == "success"), outcome.error
        (folder / name).mkdir(exist_ok=True)
        for file in ("_multigpu-v1/lead.json", "_multigpu-v1/verdict.json", "multigpu-report.json"):
            data = jobs.cluster.read(f"{outcome.attempts[0].output_prefix}/{file}")
            (folder / name / Path(file).name).write_bytes(without_this_machine(data))
        if name == "success":
            write_json(folder / "success.template.json", MessageToDict(serialize(task, BUNDLE)))
            shutil.rmtree(folder / "cache", ignore_errors=True)
            shutil.copytree(next(cache.iterdir()), folder / "cache")


def without_this_machine(data):
    """Stack traces name where things are installed, and the lead's record holds a token and the boot id."""
    data = re.sub(rb'(?<="token":")\w+|(?<="network":")[\w-]+', lambda found: re.sub(rb"\w", b"0", found[0]), data)
    for place, instead in [(Path(plugin.__file__).parents[2], "/opt/plugin"), (sys.prefix, "/opt/venv")]:
        data = data.replace(os.fsencode(place), instead.encode())
    return data.replace(os.fsencode(sys.base_prefix + "/lib/"), b"/opt/python/lib/")


if __name__ == "__main__":
    if Path(__file__).resolve().parents[2] in Path(plugin.__file__).parents:
        sys.exit(f"That is this checkout's code. Put the release's first on the import path:\n\n{__doc__}")
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    (target := Path(sys.argv[1])).mkdir(exist_ok=True)
    parts = {
        "registered": lambda: commands_and_pickles(target),
        "success": lambda: attempt(target, "success", program.survives_a_crash, "horovod-two-pods"),
        "failure": lambda: attempt(target, "failure", program.fails, "torch-two-pods"),
    }
    for part in sys.argv[2:] or parts:
        parts[part]()

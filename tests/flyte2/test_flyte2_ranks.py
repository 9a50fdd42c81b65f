"""What a rank has on Flyte 2. How jobs recover there is tested together with Flyte 1."""

import asyncio
import json
import os
import random
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from flyte2_harness import on
from flytekitplugins.multigpu import ElasticTorch, Guarded, SafeHorovod, checkpoints, run_script
from flytekitplugins.multigpu.redaction.sources import SECRET_NAMES_VARIABLE
from toolkit import Gang, count_run, own_rank, shared

pytestmark = on("flyte2")
FILES = "from flyte.io import Dir, File"
SECRET = "a value of no special shape"


class Remote:
    """Unpickles as one of the SDK's values, where the SDK is imported."""

    def __init__(self, expression):
        self._expression = expression

    def __reduce__(self):
        return eval, (f"__import__('flyte.io').{self._expression}",)


def stored(job, name):
    return job.cluster.read(f"{job.run.execution.attempts[-1].output_prefix}/{name}").decode()


def test_sixteen_ranks_unpack_the_code_once(jobs):
    def work() -> str:
        assert threading.current_thread() is threading.main_thread()
        signal.signal(signal.SIGUSR2, signal.SIG_IGN)
        asyncio.run(asyncio.sleep(0))
        shared(f"rank-{own_rank()}").write_text(f"{os.stat(__file__).st_ino} {os.stat(__file__).st_ctime_ns}")
        return " ".join([*{"flytekit", "flyteidl"} & set(sys.modules), *map(str, Path().glob("*.tar.gz"))])

    job = jobs.start(work, ElasticTorch(nproc_per_node=16))
    assert job.result() == ""
    assert re.findall(r"Code bundle .*: (.*)\.", job.logs()) == ["downloaded, extracted"]
    files = list(jobs.shared.glob("rank-*"))
    assert (len(files), len({file.read_text() for file in files})) == (16, 1)
    assert "afresh" not in job.logs()


@pytest.mark.slow
def test_files_come_once_for_a_pod_and_go_back_from_all(jobs, faulty_store):
    async def work(data: "File", more: "Dir") -> "Dir":  # noqa: F821
        random.seed(0)
        gang, script = Gang(), Path(__file__).with_name("copy_it.py")
        Path("out").mkdir(exist_ok=True)
        run_script(script, data, f"out/copy-{gang.rank}")
        assert Path(await more.download(), "a").read_text() == "a"
        value = await Dir.from_local("out")  # noqa: F821
        assert len(set(gang.gather(value.path))) == 4
        return value

    for name, text in (("data.txt", b"data"), ("more/a", b"a")):
        jobs.cluster.write(f"{(folder := jobs.cluster.upload(__file__).rpartition('/')[0])}/{name}", text)
    reads = faulty_store.add("slow", method="GET", key="(data.txt|more/a)$", bytes_per_second=1e9)
    job = jobs.start(
        work,
        ElasticTorch(nnodes=2, nproc_per_node=2),
        {"data": Remote(f"io.File(path='{folder}/data.txt')"), "more": Remote(f"io.Dir(path='{folder}/more')")},
        preamble=FILES,
        files={"copy_it.py": "import shutil, sys; shutil.copy(*sys.argv[1:])"},
    )
    outcome = job.outcome()
    assert outcome.succeeded, outcome.error.message
    assert len(reads.hits) == 4
    files = jobs.cluster.list(outcome.outputs.literals[0].value.scalar.blob.uri)
    assert {uri.rpartition("/")[2]: jobs.cluster.read(uri) for uri in files} == {f"copy-{n}": b"data" for n in range(4)}


@pytest.mark.slow
def test_a_download_waits_out_an_outage(jobs, faulty_store):
    def work(data: "File") -> int:  # noqa: F821
        return os.path.getsize(data.download_sync())

    uri = jobs.cluster.upload(__file__)
    faulty_store.add("error", key=Path(__file__).name)
    job = jobs.start(work, Guarded(), {"data": Remote(f"io.File(path='{uri}')")}, preamble=FILES)
    job.wait_for_log("Waiting for the blob store")
    faulty_store.heal()
    assert (job.result(), job.restarts()) == (os.path.getsize(__file__), [])


@pytest.mark.slow
def test_checkpoints_follow_a_restart_and_a_retry(jobs):
    def work() -> str:
        import flyte

        gang, run, own = Gang(), count_run(), flyte.ctx().checkpoint
        found = own.load_sync()
        seen = found and (found.read_text() if found.is_file() else sorted(os.listdir(found)))
        shared(f"seen-{run}-{gang.rank}").write_text(json.dumps([seen, checkpoints.latest_step()]))
        (folder := Path(f"state-{run}-{gang.rank}")).mkdir()
        (folder / f"file-{run}").write_text("x")
        checkpoints.save(folder, step=run)
        if gang.rank == 0:
            own.save_sync(b"bytes" if run == 0 else folder)
        gang.sum()
        if gang.rank == 1 and run < 2:
            raise flyte.errors.RuntimeUserError("Again", "in place") if run == 0 else ValueError("by Flyte")
        gang.sum()
        return "done"

    job = jobs.start(work, SafeHorovod(nproc_per_node=2, start_method="fork"), retries=1)
    assert job.result() == "done"
    seen = [json.loads((jobs.shared / f"seen-{run}-1").read_text())[0] for run in range(3)]
    assert seen == [None, "bytes", ["file-1"]]
    assert json.loads((jobs.shared / "seen-2-1").read_text())[1] in (0, 1)
    assert [len(report["rounds"]) for report in job.reports()] == [2, 1]
    assert "imports the task's module for itself" not in job.logs()


def test_the_report_keeps_the_tasks_own_after_a_failure_and_no_secret(jobs):
    def own_check():
        shared("checked").touch()

    async def work() -> int:
        import flyte.report

        await flyte.report.log.aio(f"<p>own page, {os.environ['PLAIN']}</p>")
        raise flyte.errors.NonRecoverableError(f"it was {os.environ['PLAIN']}")

    as_for_a_secret = {"PLAIN": SECRET, SECRET_NAMES_VARIABLE: "PLAIN"}
    job = jobs.start(work, Guarded(health_checks=[own_check]), env=as_for_a_secret, retries=2)
    error, page = job.error(), stored(job, "report.html")
    assert (error.code, error.recoverable, len(job.run.execution.attempts)) == ("NonRecoverableError", False, 1)
    assert re.match(r"rank 0 on pod \S+ raised .*\n  at .*, in work: raise flyte", error.message)
    assert ("own page" in page, "Multi-GPU" in page, (jobs.shared / "checked").exists()) == (True, True, True)
    assert SECRET not in page + error.message


@pytest.mark.slow
def test_a_pickled_task_runs_through_the_cache(jobs, tmp_path):
    from flyteidl2.core.tasks_pb2 import TaskTemplate
    from flyteidl2.task.common_pb2 import Inputs

    notebook = """
import asyncio, os, pathlib, sys, flyte, flyte.extras
from flyte._code_bundle import build_pkl_bundle
from flyte.models import CodeBundle, SerializationContext
from flytekitplugins.multigpu import ElasticTorch

config = ElasticTorch(nproc_per_node=2, nccl_collective_timeout_sec=7)
env = flyte.TaskEnvironment("cells", image="i", plugin_config=config)

@env.task
def work() -> None:
    from torch.distributed import distributed_c10d
    print("timeout", distributed_c10d.default_pg_nccl_timeout.seconds)
    sys.exit(0)

asyncio.run(build_pkl_bundle(work, upload_to_controlplane=False, copy_bundle_to=pathlib.Path.cwd()))
context = SerializationContext(version="1", code_bundle=CodeBundle(computed_version="1", pkl="ADDRESS"))
pathlib.Path("template").write_bytes(flyte.extras.serialize(work, context).task_template.SerializeToString())
"""
    subprocess.run([sys.executable, "-c", notebook], cwd=tmp_path, check=True)
    template = TaskTemplate.FromString((tmp_path / "template").read_bytes())
    arguments = template.container.args
    arguments[list(arguments).index("ADDRESS")] = jobs.cluster.upload(next(tmp_path.glob("*.pkl.gz")))
    run = jobs.cluster.start_on_flyte2(template, Inputs(), {}, None)
    assert run.wait(180).succeeded, run.logs()
    assert (run.logs().count("timeout 7"), run.logs().count("downloaded, extracted")) == (2, 1)

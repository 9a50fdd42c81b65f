"""A rank sees what a plain task sees, plus its launcher's environment."""

import dataclasses
import enum
import json
import multiprocessing
import os
import random
import sys
import zipfile
from datetime import datetime, timedelta, timezone
from pathlib import Path

import flytekit
import psutil
import pytest
from flytekit import Deck, Secret, current_context
from flytekit.types.directory import FlyteDirectory
from flytekit.types.file import FlyteFile

from devcluster import PodPlan
from flytekitplugins.multigpu import ElasticTorch, SafeHorovod
from toolkit import Gang, own_rank, shared

SECRET = "hunter2-in-the-vault"


def observe() -> str:
    import numpy
    import torch

    gang, context = Gang(), current_context()
    loader = torch.utils.data.DataLoader(range(4), num_workers=1, collate_fn=lambda batch: batch[0] * 2)
    command_lines = " ".join(" ".join(process.info["cmdline"] or []) for process in psutil.process_iter(["cmdline"]))
    secret = context.secrets.get("vault", "token")
    return gang.gather_json(
        {
            "same": {
                "execution": context.execution_id.name,
                "raw": context.raw_output_prefix,
                "checkpoint": sys.argv[sys.argv.index("--checkpoint-path") + 1],
                "has_checkpoint": context.checkpoint is not None,
                "secret": secret[::-1],
                "secret_on_a_command_line": secret in command_lines,
                "task_variable": os.environ["FROM_THE_TASK"],
                "threads": torch.get_num_threads(),
                "daemon": multiprocessing.current_process().daemon,
                "start_method": multiprocessing.get_context().get_start_method(),
                "loaded": list(loader),
            },
            "devices": os.environ["CUDA_VISIBLE_DEVICES"],
            "parent": psutil.Process().cmdline()[-1],
            "random": [
                random.random(),
                numpy.random.rand(),
                torch.rand(1).item(),
                flytekit.FlyteContextManager.current_context().file_access.get_random_string(),
            ],
        }
    )


@pytest.mark.parametrize("start_method", ["forkserver", "spawn"])
@pytest.mark.exhaustive(except_for=["horovod-forkserver", "torch-spawn"])
@pytest.mark.slow
def test_what_every_rank_sees(jobs, config, start_method):
    jobs.cluster_options["secrets"] = {("vault", "token"): SECRET}
    job = jobs.start(
        observe,
        config(nnodes=2, nproc_per_node=2, start_method=start_method),
        plans={f"worker-{i}": PodPlan(env={"CUDA_VISIBLE_DEVICES": gpus}) for i, gpus in enumerate(["4,5", "0,7"])},
        secret_requests=[Secret("vault", "token", mount_requirement=Secret.MountType.ENV_VAR)],
        environment={"FROM_THE_TASK": "it's $HOME; `x`"},
    )
    ranks = json.loads(job.result())
    raw_prefix = job.outcome().attempts[0].raw_output_prefix
    for rank in ranks:
        assert rank["same"] == {
            "execution": job.run.execution.name,
            "raw": raw_prefix,
            "checkpoint": f"{raw_prefix}/_flytecheckpoints",
            "has_checkpoint": True,
            "secret": SECRET[::-1],
            "secret_on_a_command_line": False,
            "task_variable": "it's $HOME; `x`",
            "threads": 1,
            "daemon": False,
            "start_method": "fork",
            "loaded": [0, 2, 4, 6],
        }
    assert [rank["devices"] for rank in ranks] == ["4,5", "4,5", "0,7", "0,7"]
    assert [len(set(draws)) for draws in zip(*(rank["random"] for rank in ranks), strict=True)] == [4] * 4
    assert [rank["parent"] == "fork-server" for rank in ranks] == [start_method == "forkserver"] * 4
    assert SECRET not in job.logs()


def test_the_users_thread_count_is_kept(jobs):
    def threads() -> str:
        return Gang().gather_json(os.environ["OMP_NUM_THREADS"])

    job = jobs.start(threads, ElasticTorch(nproc_per_node=2), environment={"OMP_NUM_THREADS": "2"})
    assert json.loads(job.result()) == ["2", "2"]


@dataclasses.dataclass
class Data:
    nested: FlyteFile


@pytest.mark.slow
def test_files_and_directories_are_fetched_once_for_a_pods_ranks(jobs):
    def read(file: FlyteFile, directory: FlyteDirectory, data: Data) -> str:
        from flytekit.core.data_persistence import FileAccessProvider

        real_get = FileAccessProvider.get

        async def counted_get(self, source, *args, **kwargs):
            with shared("downloads").open("a") as downloads:
                print(source, file=downloads)
            return await real_get(self, source, *args, **kwargs)

        FileAccessProvider.get = counted_get
        gang = Gang()
        gang.sum()
        with open(file, "a") as own_copy:
            own_copy.write(str(gang.rank))
        gang.sum()
        return gang.gather_json([Path(path).read_text() for path in (file, Path(directory, "a", "b"), data.nested)])

    jobs.cluster_options["storage"] = "s3"
    for name in ("file", "directory/a/b", "nested"):
        jobs.cluster.write(f"s3://dev-cluster/{name}", name.encode())
    inputs = {
        "file": FlyteFile("s3://dev-cluster/file"),
        "directory": FlyteDirectory("s3://dev-cluster/directory"),
        "data": Data(FlyteFile("s3://dev-cluster/nested")),
    }
    job = jobs.start(read, ElasticTorch(nproc_per_node=4), inputs, helpers=[Data])
    assert json.loads(job.result()) == [[f"file{rank}", "directory/a/b", "nested"] for rank in range(4)]
    assert len((jobs.shared / "downloads").read_text().splitlines()) == 3


class Colour(enum.Enum):
    RED = "red"


@dataclasses.dataclass
class Score:
    rank: int


@pytest.mark.slow
def test_outputs_of_every_kind_decks_and_artifact_metadata_come_from_rank_0_once(jobs):
    preamble = """
import pandas, torch
from typing import Annotated, NamedTuple
from flytekit import Artifact
class Card:
    def serialize_to_string(self, context, name): return "card", "made by rank " + os.environ["RANK"]
MODEL = Artifact(name="model", partition_keys=["rank"])
class Outputs(NamedTuple):
    file: Annotated[FlyteFile, MODEL]
    directory: FlyteDirectory
    table: pandas.DataFrame
    tensor: torch.Tensor
    pickled: complex
    score: Score
    colour: Colour
    times: dict[str, list[timedelta]]
    moment: datetime | None
    offloaded: str
"""

    def produce():
        import pandas
        import torch

        rank, module = own_rank(), globals()
        Deck("mine", f"deck of rank {rank}")
        Deck.publish()
        directory = Path(current_context().working_directory)
        (directory / "weights").write_text(f"weights of rank {rank}")
        return module["Outputs"](
            module["MODEL"].create_from(FlyteFile(str(directory / "weights")), module["Card"](), rank=str(rank)),
            FlyteDirectory(str(directory)),
            pandas.DataFrame({"rank": [rank]}),
            torch.tensor([rank + 1]),
            complex(rank, 1),
            Score(rank),
            Colour.RED,
            {"step": [timedelta(seconds=rank + 1)]},
            datetime(2020, 1, 1 + rank, tzinfo=timezone.utc),
            str(rank) * 3_000_000,
        )

    job = jobs.start(
        produce,
        ElasticTorch(nproc_per_node=2),
        helpers=[Colour, Score],
        preamble=preamble,
        returns="Outputs",
        enable_deck=True,
        deck_fields=(),
    )
    values, outcome = job.result(), job.outcome()
    assert Path(values["file"]).read_text() == Path(values["directory"], "weights").read_text() == "weights of rank 0"
    assert (values["table"]["rank"].tolist(), values["tensor"].tolist(), values["pickled"]) == ([0], [1], 1j)
    assert (values["score"].rank, values["colour"].value, values["moment"].day) == (0, "red", 1)
    assert values["times"] == {"step": [timedelta(seconds=1)]}
    assert values["offloaded"] == "0" * 3_000_000
    assert outcome.outputs.literals["offloaded"].HasField("offloaded_metadata")
    assert outcome.outputs.literals["file"].metadata["card"] == "made by rank 0"
    (attempt,) = outcome.attempts
    deck = jobs.cluster.read(f"{attempt.output_prefix}/deck.html").decode()
    assert ("deck of rank 0" in deck, "deck of rank 1" in deck) == (True, False)
    assert sum(uri.endswith("weights") for uri in jobs.cluster.list(attempt.raw_output_prefix)) == 2


def test_runtime_packages_are_installed_once_for_a_pods_ranks(jobs):
    def use() -> str:
        return Gang().gather_json(__import__("at_run_time").VALUE)

    wheel = jobs.shared / "at_run_time-1-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("at_run_time.py", "VALUE = 5")
        archive.writestr("at_run_time-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: at_run_time\nVersion: 1\n")
        archive.writestr("at_run_time-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr("at_run_time-1.dist-info/RECORD", "")
    target = str(jobs.shared / "site")
    variables = {"_F_RUNTIME_PACKAGES": str(wheel), "PIP_TARGET": target, "PIP_NO_INDEX": "1", "PYTHONPATH": target}
    job = jobs.start(use, ElasticTorch(nproc_per_node=3), env={**variables, "PIP_DISABLE_PIP_VERSION_CHECK": "1"})
    assert json.loads(job.result()) == [5] * 3
    assert job.logs().count("Successfully installed") == 1


@pytest.mark.slow
def test_logs_have_whole_lines_one_prefix_and_a_file_for_each_rank(jobs):
    def chatter() -> None:
        gang = Gang()
        for step in range(200):
            os.write(2, f"\r{step}/200".encode())
            for piece in (f"rank {gang.rank}", " step ", f"{step}\n"):
                os.write(1, piece.encode())
        os.write(1, b"no newline, and not UTF-8 \xff")

    job = jobs.start(chatter, SafeHorovod(nproc_per_node=3), env={"FLYTE_MULTIGPU_LOG_DIR": str(jobs.shared)})
    job.result()
    lines = job.pod().log().splitlines()
    for rank in range(3):
        steps = [f"rank {rank} step {step}" for step in range(200)]
        assert [line for line in lines if f"rank {rank} step" in line] == [f"[rank {rank}] {step}" for step in steps]
        assert f"[rank {rank}] no newline, and not UTF-8 \ufffd" in lines
        assert f"[rank {rank}] 199/200" in lines
        in_file = (jobs.shared / job.pod().name / f"rank-{rank}.log").read_text().splitlines()
        assert [line for line in in_file if " step " in line] == steps
    assert sum("/200" in line for line in lines) < 20


@pytest.mark.exhaustive
def test_auto_means_one_rank_where_there_is_no_gpu(jobs):
    def size() -> int:
        return Gang().size

    job = jobs.start(size, SafeHorovod(nproc_per_node="auto"), env={"CUDA_VISIBLE_DEVICES": ""})
    assert job.result() == 1
    assert "No GPU is visible" in job.logs()


@pytest.mark.slow
def test_what_kubectl_exec_leaves_running_survives_a_restart(jobs):
    def train() -> bool:
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            print("training")
            while not shared("crash").exists():
                __import__("time").sleep(0.05)
            os._exit(1)
        return psutil.pid_exists(int(shared("crash").read_text()))

    job = jobs.start(train, ElasticTorch())
    job.wait_for_log("] training")
    jobs.own_commands.append("sleep 600")
    debugger = job.pod().exec(["sh", "-c", "sleep 600 >/dev/null 2>&1 & echo $!"])
    (jobs.shared / "pid").write_text(debugger.stdout)
    (jobs.shared / "pid").rename(jobs.shared / "crash")
    assert job.result() is True


@pytest.mark.parametrize("reads_rank", [False, True], ids=["shared", "reads RANK"])
@pytest.mark.exhaustive(except_for=["shared"])
def test_forked_ranks_share_the_working_directory_and_the_modules_objects_for_one_round(jobs, reads_rank):
    preamble = f"""
import tempfile
SCRATCH, COUNT = tempfile.TemporaryDirectory(), multiprocessing.Value("i")
RANK = {reads_rank} and os.environ.get("RANK")
"""

    def gather() -> str:
        gang, module = Gang(), globals()
        directories = [current_context().working_directory, module["SCRATCH"].name]
        for directory in directories:
            Path(directory, f"part-{os.getpid()}").touch()
        with module["COUNT"].get_lock():
            module["COUNT"].value += 1
        gang.sum()
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            os._exit(1)
        parts = [len(list(Path(directory).glob("part-*"))) for directory in directories]
        return gang.gather_json([*parts, module["COUNT"].value, module["RANK"]])

    job = jobs.start(gather, ElasticTorch(nproc_per_node=2, start_method="fork"), preamble=preamble)
    expected = [[2, 1, 1, "0"], [2, 1, 1, "1"]] if reads_rank else [[2, 2, 2, False]] * 2
    assert json.loads(job.result()) == expected

"""What a task returns is stored whole, whichever rank, thread or process wrote it."""

import atexit
import dataclasses
import os
import subprocess
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import flytekit
import pytest
from flytekit.types.directory import FlyteDirectory
from flytekit.types.file import FlyteFile

from flytekitplugins.multigpu import ElasticTorch, Timeouts, checkpoints
from toolkit import Gang, own_rank, shared, wait_for


def contents(directory):
    root = Path(directory)
    return {str(path.relative_to(root)): path.read_text() for path in root.rglob("*") if path.is_file()}


@dataclasses.dataclass
class Result:
    directory: FlyteDirectory
    file: FlyteFile


@pytest.mark.slow
def test_slower_ranks_threads_exit_handlers_and_children_all_get_their_say(jobs):
    def train() -> Result:
        def write(name, text="whole"):
            Path(name).parent.mkdir(exist_ok=True)
            time.sleep(0.5)
            Path(name).write_text(text)

        if own_rank() == 0:
            threading.Thread(target=lambda: (wait_for("rank 1 has returned"), write("model", "by a thread"))).start()
            shared("rank 0 has returned").touch()
        else:
            wait_for("rank 0 has returned")
            write("out/slow rank")
            write("out/rewritten", "half")
            atexit.register(write, "out/rewritten")
            globals()["never_closed"] = open("out/unflushed", "w")  # noqa: SIM115
            globals()["never_closed"].write("whole")
            subprocess.Popen(
                f"while kill -0 {os.getpid()}; do sleep 0.1; done; sleep 1; printf whole >out/child", shell=True
            )
            shared("rank 1 has returned").touch()
        return Result(FlyteDirectory("out"), FlyteFile("model"))

    job = jobs.start(train, ElasticTorch(nproc_per_node=2), helpers=[Result])
    result = job.result()
    assert contents(result.directory) == dict.fromkeys(["slow rank", "rewritten", "unflushed", "child"], "whole")
    assert Path(result.file).read_text() == "by a thread"
    job.assert_nothing_left()


@pytest.mark.exhaustive(except_for=["torch"])
def test_a_directory_holds_the_files_of_every_pod(jobs, config):
    def train() -> tuple[FlyteDirectory, FlyteDirectory]:
        rank, own = Gang().rank, Path(flytekit.current_context().working_directory)
        (out := checkpoints.scratch_dir() / "out").mkdir()
        (out / f"part [{rank}]").write_text("rows")
        (out / "config.json").write_text("{}")
        (out / "train.log").write_text(f"pod {rank}")
        (own / f"own-{rank}").write_text("rows")
        return (FlyteDirectory(str(out)) if rank == 0 else None), FlyteDirectory(str(own))

    jobs.cluster_options["storage"] = "s3"
    job = jobs.start(train, config(nnodes=2))
    outcome = job.outcome()
    assert outcome.succeeded, outcome.error.message

    def stored(name):
        uri = outcome.outputs.literals[name].scalar.blob.uri
        return {each.removeprefix(f"{uri}/"): jobs.cluster.read(each).decode() for each in jobs.cluster.list(uri)}

    logs = {"train.log": "pod 0", "train.rank-1.log": "pod 1"}
    assert stored("o0") == {"part [0]": "rows", "part [1]": "rows", "config.json": "{}", **logs}
    assert stored("o1") == {"own-0": "rows", "own-1": "rows"}
    assert "train.log as train.rank-1.log" in job.logs()


def test_a_generator_runs_to_its_end_on_every_rank(jobs):
    def rows() -> Iterator[float]:
        gang = Gang()
        for row in range(3):
            yield gang.sum(row)
        shared(f"ended-{gang.rank}").touch()

    outcome = jobs.start(rows, ElasticTorch(nproc_per_node=2)).outcome()
    assert [row.scalar.primitive.float_value for row in outcome.outputs.literals["o0"].collection.literals] == [0, 2, 4]
    assert (jobs.shared / "ended-1").exists()


@pytest.mark.slow
def test_rank_0_that_returns_early_with_a_file_is_named_and_does_not_wait_for_the_others(jobs):
    def train() -> FlyteFile:
        gang = Gang()
        Path("model").touch()
        if gang.rank == 1:
            gang.sum()
        return FlyteFile("model")

    error = jobs.start(train, ElasticTorch(nproc_per_node=2, timeouts=Timeouts(hang=40))).error()
    assert error.message.startswith("rank 0 on pod")
    assert "returned from the task while other ranks still needed it" in error.message

"""Times how long `checkpoints.save` blocks against stock flytekit's `checkpoint.save`, in turns, in one real job.

python benchmarks/checkpoints.py [--megabytes 500] [--runs 3]
"""

import hashlib
import json
import os
import statistics
import tempfile
import time
from pathlib import Path

import click
import flytekit
import kit  # noqa: F401
from flytekit.core.checkpointer import SyncCheckpoint

from flytekitplugins.multigpu import ElasticTorch, checkpoints
from flytekitplugins.multigpu.storage import blobs
from harness import Jobs

TARGET = 0.1


def timed_saves(megabytes: int, runs: int) -> str:
    def seconds(call, *arguments, **options):
        started = time.perf_counter()
        call(*arguments, **options)
        return time.perf_counter() - started

    def fill():
        with file.open("r+b") as opened:
            block = os.urandom(10**6)
            for _ in range(megabytes):
                opened.write(block)
        return hashlib.sha256(block * megabytes).hexdigest()

    raw = flytekit.current_context().raw_output_prefix
    stock, file = SyncCheckpoint(f"{raw}/stock"), checkpoints.scratch_dir() / "model.bin"
    file.touch()
    times = {"stock": [], "ours": []}
    for step in range(runs):
        saved = fill()
        times["stock"].append(seconds(stock.save, file))
        times["ours"].append(seconds(checkpoints.save, file, step=step))
        fill()  # In place and at once, which must not reach the checkpoint.
        manifest = f"{raw}/_flytecheckpoints-multigpu-v1/steps/manifests/0000-0000-{step:09}.json"
        while not (stored := blobs.read(manifest)):
            time.sleep(0.2)
        (entry,) = json.loads(stored)["files"]
        if hashlib.sha256(blobs.read(entry["uri"])).hexdigest() != saved:
            raise AssertionError("The stored checkpoint is not what the file held when it was saved.")
    return json.dumps(times)


@click.command(help=__doc__)
@click.option("--megabytes", type=click.IntRange(min=1), default=500)
@click.option("--runs", type=click.IntRange(min=1), default=3)
def main(megabytes: int, runs: int) -> None:
    with tempfile.TemporaryDirectory() as directory:
        jobs = Jobs(Path(directory))
        jobs.cluster_options.update(storage="s3", isolate=False)
        try:
            job = jobs.start(timed_saves, ElasticTorch(), {"megabytes": megabytes, "runs": runs})
            outcome = job.run.wait(timeout=3600)
        finally:
            jobs.close()
    if not outcome.succeeded:
        raise click.ClickException(outcome.error.message)
    times = json.loads(outcome.outputs.literals["o0"].scalar.primitive.string_value)
    click.echo(f"{megabytes} MB to moto on loopback, {os.cpu_count()} cores, {runs} runs. Target: {TARGET}x.\n")
    click.echo("| Call | Blocks for (median) | Range | Against stock |\n|---|---|---|---|")
    for case, call in [("stock", "Flyte's `checkpoint.save`"), ("ours", "`checkpoints.save`")]:
        median, spread = statistics.median(times[case]), f"{min(times[case]):.2f} to {max(times[case]):.2f} s"
        click.echo(f"| {call} | {median:.2f} s | {spread} | {median / statistics.median(times['stock']):.3f}x |")
    if statistics.median(times["ours"]) > TARGET * statistics.median(times["stock"]):
        raise click.ClickException("The target was missed.")


if __name__ == "__main__":
    main()

"""Times `flyte-multigpu fast-execute -- true` against `pyflyte-fast-execute -- true`, in turns, on one bundle.

python benchmarks/fast_execute.py [--store local|s3] [--scales 1,10] [--runs 3]
"""

from __future__ import annotations

import base64
import contextlib
import hashlib
import io
import logging
import os
import random
import shutil
import statistics
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import click

FILES = 2_000
FILE_SIZE = 25_000
SCRIPTS = Path(sysconfig.get_path("scripts"))
STOCK = [str(SCRIPTS / "pyflyte-fast-execute")]
TARGETS = {"cold": 1.0, "warm, empty destination": 0.25, "warm, filled destination": 0.25}
OURS = [str(SCRIPTS / "flyte-multigpu"), "fast-execute"]

# A child's peak memory starts at its parent's, so a small process does the measuring.
MEASURE = """
import resource, subprocess, sys, time
started = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
"""


class Sample(NamedTuple):
    seconds: float
    peak_mib: float


def make_bundle(store: Path, scale: int) -> str:
    """Writes an archive with flytekit's headers, under its MD5, and returns its key."""
    chance, path = random.Random(0), store / "fast0.tar.gz"
    with tarfile.open(path, "w:gz", compresslevel=1) as tar:
        for index in range(FILES * scale):
            header = tarfile.TarInfo(f"package{index // 50}/module{index}.py")
            header.size, header.mtime = FILE_SIZE, 315532800.0  # A float, so each file gets a PAX header.
            tar.addfile(header, io.BytesIO(base64.b16encode(chance.randbytes(FILE_SIZE // 2))))
    key = f"project/development/{base64.b32encode(hashlib.md5(path.read_bytes()).digest()).decode()}/{path.name}"
    (store / key).parent.mkdir(parents=True)
    path.rename(store / key)
    return key


@contextlib.contextmanager
def served_by_s3(path: Path, key: str) -> Iterator[tuple[str, dict[str, str]]]:
    import boto3
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        endpoint = "http://{}:{}".format(*server.get_host_and_port())
        s3 = boto3.client("s3", "us-east-1", endpoint_url=endpoint, aws_access_key_id="a", aws_secret_access_key="b")
        s3.create_bucket(Bucket="bundles")
        s3.put_object(Bucket="bundles", Key=key, Body=path.read_bytes())
        credentials = {"FLYTE_AWS_ACCESS_KEY_ID": "a", "FLYTE_AWS_SECRET_ACCESS_KEY": "b"}
        yield f"s3://bundles/{key}", {"FLYTE_AWS_ENDPOINT": endpoint, **credentials}
    finally:
        server.stop()


def measure(program: list[str], uri: str, destination: Path, environ: dict[str, str], files: int) -> Sample:
    destination.mkdir(exist_ok=True)
    os.sync()  # No run pays for the writes of the one before.
    command = [*program, "--additional-distribution", uri, "--dest-dir", str(destination), "--", "true"]
    result = subprocess.run([sys.executable, "-c", MEASURE, *command], env=environ, capture_output=True, text=True)
    if result.returncode or sum(1 for _ in destination.rglob("*.py")) != files:
        raise click.ClickException(f"{program[0]} did not unpack the bundle:\n{result.stderr}")
    return Sample(*map(float, result.stdout.split()))


def compare(scratch: Path, uri: str, variables: dict[str, str], files: int, runs: int) -> dict[str, Sample]:
    samples = defaultdict(list)
    for run in range(runs):
        work = scratch / f"run{run}"
        work.mkdir()
        environ = {**os.environ, **variables, "FLYTE_MULTIGPU_CACHE_DIR": str(work / "cache"), "TMPDIR": str(work)}
        for case, program, destination in [
            ("stock", STOCK, "stock"),
            ("cold", OURS, "cold"),
            ("warm, empty destination", OURS, "warm"),
            ("warm, filled destination", OURS, "warm"),
        ]:
            samples[case].append(measure(program, uri, work / destination, environ, files))
        shutil.rmtree(work)
    return {case: Sample(*map(statistics.median, zip(*taken, strict=True))) for case, taken in samples.items()}


@click.command(help=__doc__)
@click.option("--store", type=click.Choice(["local", "s3"]), default="local", help="s3 is moto, on loopback.")
@click.option("--scales", default="1,10", help="Multiples of 2,000 files and 50 MB.")
@click.option("--runs", type=click.IntRange(min=1), default=3, help="Of the first scale, which has targets.")
def main(store: str, scales: str, runs: int) -> None:
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    click.echo(f"{store} store, {os.cpu_count()} cores, medians of {runs}. Targets: cold 1.0x, warm 0.25x.\n")
    click.echo("| Bundle | Case | Time | Against stock | Peak memory |\n|---|---|---|---|---|")
    missed = []
    for place, scale in enumerate(map(int, scales.split(","))):
        with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
            scratch, files = Path(name), FILES * scale
            key = make_bundle(scratch, scale)
            local: tuple[str, dict[str, str]] = (str(scratch / key), {})
            uri, variables = stack.enter_context(served_by_s3(scratch / key, key)) if store == "s3" else local
            medians = compare(scratch, uri, variables, files, 1 if place else runs)
        for case, (seconds, peak_mib) in medians.items():
            bundle, ratio = f"{files:,} files, {files * FILE_SIZE // 10**6} MB", seconds / medians["stock"].seconds
            click.echo(f"| {bundle} | {case} | {seconds:.2f} s | {ratio:.2f}x | {peak_mib:.0f} MiB |")
            if not place and ratio > TARGETS.get(case, 1):
                missed.append(case)
    if missed:
        raise click.ClickException(f"Targets were missed: {'; '.join(missed)}")


if __name__ == "__main__":
    main()

"""Peak memory and throughput of a checkpoint's upload and download on MinIO, against s3fs's defaults.

python benchmarks/transfers.py [--mebibytes 2048] [--files 1 --files 8]
"""

import filecmp
import multiprocessing
import os
import re
import shutil
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import click
import kit  # noqa: F401

from flytekitplugins.multigpu.storage import blobs

MIB = 2**20
MOST_MEMORY = 768
LEAST_RATIO = 0.8
FILES_AT_ONCE = 4


def measure(mover, direction, pairs):
    """In a process of its own. Returns seconds, seconds of CPU, and the whole process's peak memory in MiB."""
    from flytekit.core.data_persistence import default_local_file_access_provider

    stock = default_local_file_access_provider.get_filesystem("s3")
    move = {
        ("s3fs", "up"): lambda file, uri: stock.put_file(str(file), uri),
        ("s3fs", "down"): lambda file, uri: stock.get_file(uri, str(file)),
        ("plugin", "up"): blobs.upload,
        ("plugin", "down"): lambda file, uri: blobs.download(uri, file),
    }[mover, direction]
    (stock.exists if mover == "s3fs" else blobs.read)(f"{pairs[0][1]}.absent")  # Connects.
    began, cpu = time.perf_counter(), time.process_time()
    with ThreadPoolExecutor(FILES_AT_ONCE) as pool:
        list(pool.map(lambda pair: move(*pair), pairs))
    seconds, cpu = time.perf_counter() - began, time.process_time() - cpu
    return seconds, cpu, int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def there_and_back(mover, sources, prefix):
    """Returns the measurements by direction."""
    uris = [f"{prefix}/{file.name}" for file in sources]
    copies = [file.with_suffix(".copy") for file in sources]
    results = {}
    for direction, files in ("up", sources), ("down", copies):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            results[direction] = process.submit(measure, mover, direction, [*zip(files, uris, strict=True)]).result()
    for source, copy in zip(sources, copies, strict=True):
        if not filecmp.cmp(source, copy, shallow=False):
            raise click.ClickException(f"{mover} did not bring {source.name} back whole")
        copy.unlink()
    return results


@click.command(help=__doc__)
@click.option("--mebibytes", default=2048)
@click.option("--files", "counts", multiple=True, type=int, default=[1, 8])
def main(mebibytes, counts):
    from storage.emulators import minio

    has_missed = False
    print("| Files | Direction | s3fs's defaults | This plugin | Throughput |\n|---|---|---|---|---|")
    for count in counts:
        with tempfile.TemporaryDirectory() as directory:
            sources = [Path(directory, f"shard-{number}") for number in range(count)]
            for source in sources:
                block = os.urandom(MIB - 8)
                with source.open("wb") as file:
                    file.writelines(block + number.to_bytes(8, "big") for number in range(mebibytes // count))
            results = {}
            for mover in "s3fs", "plugin":
                (data := Path(directory, "minio")).mkdir()
                with minio(data) as (prefix, variables):
                    os.environ.update(variables)
                    results[mover] = there_and_back(mover, sources, prefix)
                shutil.rmtree(data)
        for direction in "up", "down":
            stock, ours = results["s3fs"][direction], results["plugin"][direction]
            cells = [f"{mebibytes / s:.0f} MiB/s, {cpu:.1f} s of CPU, {top:,.0f} MiB" for s, cpu, top in (stock, ours)]
            is_met = (ratio := stock[0] / ours[0]) >= LEAST_RATIO and ours[2] <= MOST_MEMORY
            has_missed |= not is_met
            print(f"| {count} | {direction} | {' | '.join(cells)} | {ratio:.2f}x{'' if is_met else ', MISSED'} |")
    print(f"Targets: at most {MOST_MEMORY} MiB, and at least {LEAST_RATIO}x.")
    sys.exit(has_missed)


if __name__ == "__main__":
    main()

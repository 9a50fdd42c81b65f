"""How well, how fast and at what cost hangs are caught.

\b
python benchmarks/hangs.py jobs [--count 50] [--parallel 6] [--kind KIND]... [--results FILE [--resume]]
python benchmarks/hangs.py guard
"""

import asyncio
import contextlib
import ctypes
import json
import os
import random
import signal
import socket
import socketserver
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click
import kit  # noqa: F401

from flytekitplugins.multigpu import ElasticTorch, SafeHorovod, Timeouts, slow_section
from harness import Jobs

HANGS = ("sleep", "lock", "skip", "loader", "sigstop", "gil", "logger", "logger in a loop", "no answer")
HEALTHY = ("first step", "compute", "write", "children", "section", "in turn", "calls", "pool", "asyncio")
_WITH_A_SERVICE = (*HANGS[-3:], *HEALTHY[-3:])


def play(kind: str, special: int, step: int, seconds: float, port: int):
    from toolkit import Gang, shared

    def compute(seconds):
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            sum(range(1000))

    def call(request=b"?"):
        with socket.create_connection(("127.0.0.1", port)) as connection:
            connection.sendall(request)
            connection.recv(1)

    def calls(seconds):
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            call()

    async def async_calls(seconds):
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            writer.write(b"?")
            await reader.read(1)
            writer.close()

    async def hang_beside_a_logger():
        logger = asyncio.create_task(async_calls(1000))
        await asyncio.Event().wait()
        await logger

    gang = Gang()
    for _ in range(0 if kind == "first step" else step):
        gang.sum()
    shared(f"began-{gang.rank}").write_text(str(time.time()))
    if kind == "in turn":
        for turn in range(gang.size):
            compute(seconds / gang.size * (turn == gang.rank))
            gang.sum()
    elif gang.rank != special:
        pass
    elif kind in ("first step", "compute"):
        compute(seconds)
    elif kind == "write":
        with open("scratch", "wb", buffering=0) as file:
            for _ in range(int(10 * seconds)):
                file.write(bytes(65536))
                time.sleep(0.1)
    elif kind == "children":
        subprocess.run(["timeout", str(seconds), "sh", "-c", "while :; do :; done"])
    elif kind == "section":
        with slow_section("a wait", timeout=10 * seconds):
            time.sleep(seconds)
    elif kind == "calls":
        calls(seconds)
    elif kind == "pool":
        ThreadPoolExecutor(1).submit(calls, seconds).result()
    elif kind == "asyncio":
        asyncio.run(async_calls(seconds))
    elif kind == "logger":
        threading.Thread(target=calls, args=(1000,), daemon=True).start()
        threading.Event().wait()
    elif kind == "logger in a loop":
        asyncio.run(hang_beside_a_logger())
    elif kind == "no answer":
        call(b"")
    elif kind == "sleep":
        time.sleep(1000)
    elif kind == "lock":
        lock = threading.Lock()
        lock.acquire(), lock.acquire()
    elif kind == "skip":
        with contextlib.suppress(ZeroDivisionError):
            gang.sum(1 / 0)
        threading.Event().wait()
    elif kind == "loader":
        list(gang.torch.utils.data.DataLoader([0], num_workers=1, collate_fn=lambda _: time.sleep(1000)))
    elif kind == "sigstop":
        os.kill(os.getpid(), signal.SIGSTOP)
    elif kind == "gil":
        ctypes.PyDLL(None).sleep(1000)
    gang.sum()


class SlowService(socketserver.BaseRequestHandler):
    def handle(self) -> None:
        with contextlib.suppress(OSError):
            if self.request.recv(1):
                time.sleep(0.3)
                self.request.sendall(b"!")


@contextlib.contextmanager
def slow_service():
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), SlowService) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


@contextlib.contextmanager
def harness():
    with tempfile.TemporaryDirectory() as directory, contextlib.closing(Jobs(Path(directory))) as jobs:
        yield jobs


_defining = threading.Lock()


def kind_of(seed: int) -> str:
    """Even seeds hang, odd ones are healthy. The first 18 have every kind."""
    kinds = HEALTHY if seed % 2 else HANGS
    return kinds[seed // 2 % len(kinds)]


def run_seed(seed: int, limit: float) -> dict:
    draw, kind = random.Random(seed), kind_of(seed)
    config = draw.choice([ElasticTorch, SafeHorovod])
    pods, slots = draw.choice([(1, 2), (1, 2), (1, 3), (2, 1)])
    special = draw.randrange(pods * slots)
    inputs = {"kind": kind, "special": special, "step": draw.randint(1, 30), "seconds": 3 * limit}
    options = config(nnodes=pods, nproc_per_node=slots, max_restarts=0, timeouts=Timeouts(hang=limit))
    with slow_service() as port, harness() as jobs:
        if kind in _WITH_A_SERVICE:
            jobs.cluster_options["isolate"] = False  # To reach it on loopback.
        with _defining:
            job = jobs.start(play, options, {**inputs, "port": port})
        outcome = job.run.wait(300)
        result = {"seed": seed, "kind": kind, "launcher": config.__name__, "pods": pods, "load": os.getloadavg()[0]}
        if outcome.succeeded or seed % 2:
            return {**result, "right": outcome.succeeded == bool(seed % 2), "error": str(outcome.error)[:600]}
        pod = job.pods()[special // slots].name
        right = outcome.error.code == "RankHung" and outcome.error.message.startswith(f"rank {special} on pod {pod} ")
        began = max(float(file.read_text()) for file in jobs.shared.glob("began-*"))
        stored = os.path.getmtime(f"{outcome.attempts[0].output_prefix.removeprefix('file://')}/error.pb")
        return {**result, "right": right, "late": stored - began - limit, "error": outcome.error.message[:600]}


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.option("--count", default=50, help="Of each: hangs and healthy jobs.")
@click.option("--parallel", default=6, help="Jobs at once. More of them than cores load the CPU.")
@click.option("--limit", default=2.0, help="The `hang` limit. Healthy phases last three times as long.")
@click.option("--results", type=click.Path(path_type=Path), help="One line of JSON for each job.")
@click.option("--resume", is_flag=True, help="Count the seeds in --results, instead of running them again.")
@click.option("--kind", "kinds", multiple=True, type=click.Choice(HANGS + HEALTHY), help="Only these. Repeatable.")
@click.option("--budget", default=float("inf"), help="Start no job after this many seconds.")
def jobs(
    count: int, parallel: int, limit: float, results: Path | None, resume: bool, kinds: tuple, budget: float
) -> None:
    """Seeded hangs and seeded healthy jobs, on the dev-cluster. Exits with 1 if any outcome is wrong."""
    if results and not resume:
        results.write_text("")
    seeds = {seed for seed in range(2 * count) if not kinds or kind_of(seed) in kinds}
    done = [json.loads(line) for line in results.read_text().splitlines()] if results and results.exists() else []
    deadline = time.monotonic() + budget

    def run(seed: int) -> None:
        if time.monotonic() < deadline:
            done.append(result := run_seed(seed, limit))
            if results:
                with results.open("a") as file:
                    print(json.dumps(result), file=file)

    with ThreadPoolExecutor(parallel) as pool:
        list(pool.map(run, sorted(seeds - {result["seed"] for result in done})))
    if not done:
        raise click.ClickException("No job ran. Raise --count or --budget.")
    right = Counter((result["seed"] % 2, result["right"]) for result in done)
    print(f"Hangs with the right rank and pod: {right[0, True]} of {right[0, True] + right[0, False]}")
    print(f"Healthy jobs that were killed: {right[1, False]} of {right[1, True] + right[1, False]}")
    if late := sorted(result["late"] for result in done if "late" in result):
        print(f"From the limit to the stored verdict: median {statistics.median(late):.2f} s, worst {late[-1]:.2f} s")
        print(f"Later than 3 s: {sum(seconds > 3 for seconds in late)}")
    print(f"Median load average: {statistics.median(result['load'] for result in done):.1f} on {os.cpu_count()} cores")
    for result in done:
        if not result["right"]:
            print("Wrong:", result)
    sys.exit(not all(result["right"] for result in done))


@main.command()
def guard() -> None:
    """What the guard costs other tasks when it is off."""
    code = "import flytekitplugins, typing, time; t = time.perf_counter(); import flytekitplugins.multigpu.guard; "
    command = [sys.executable, "-c", code + "print(time.perf_counter() - t)"]
    seconds = statistics.median(float(subprocess.check_output(command)) for _ in range(9))
    print(f"The guard's import when it is off: {1000 * seconds:.2f} ms")


if __name__ == "__main__":
    main()

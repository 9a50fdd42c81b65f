"""How well, how fast and at what cost hangs are caught.

\b
python benchmarks/hangs.py jobs [--count 100] [--parallel 3] [--kind KIND]... [--results FILE [--resume]]
python benchmarks/hangs.py guard
"""

import contextlib
import json
import math
import os
import random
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
import hang_kinds
import kit  # noqa: F401
from hang_kinds import HANGS, HEALTHY

from devcluster.waiting import wait_until
from flytekitplugins.multigpu import ElasticTorch, SafeHorovod, Timeouts
from harness import Jobs

_SLOW_LINK = 1_000_000
# By kind: the error's code, and what its first line must say besides the rank and the pod.
_CAUSES = {"finally": ("USER:RuntimeError", "no label"), "prefetch thread": ("RankHung", "no label")}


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
    """Even seeds hang, odd ones are healthy. They take the kinds in turn."""
    kinds = list(HEALTHY if seed % 2 else HANGS)
    return kinds[seed // 2 % len(kinds)]


def run_seed(seed: int, limit: float) -> dict:
    draw, kind = random.Random(seed), kind_of(seed)
    play = {**HANGS, **HEALTHY}[kind]
    config = draw.choice([ElasticTorch] + [SafeHorovod] * (play not in hang_kinds.ONLY_ON_TORCH))
    pods, slots = (2, 1) if kind == "slow link" else draw.choice([(1, 2), (1, 2), (1, 3), (2, 1)])
    special = draw.randrange(pods * slots)
    inputs = {"kind": kind, "special": special, "step": draw.randint(1, 30), "seconds": 3 * limit}
    # The task's own `hang` would come before the timeout in its code.
    is_platforms = play is hang_kinds.with_its_own_timeout
    timeouts, env = (
        (Timeouts(), {"FLYTE_MULTIGPU_TIMEOUT_HANG": str(limit)}) if is_platforms else (Timeouts(hang=limit), {})
    )
    options = config(nnodes=pods, nproc_per_node=slots, max_restarts=0, timeouts=timeouts)
    with slow_service() as port, harness() as jobs:
        if play is hang_kinds.with_a_service:
            jobs.cluster_options["isolate"] = False  # To reach it on loopback.
        with _defining:
            job = jobs.start(play, options, {**inputs, "port": port}, env=env, helpers=hang_kinds.HELPERS)
        if kind == "slow link":
            wait_until(lambda: any(jobs.shared.glob("began-*")) or job.run.outcome, 300, lambda: "no rank has begun")
            job.pods()[special].throttle(_SLOW_LINK)
            (jobs.shared / "throttled").touch()
        result = {"seed": seed, "kind": kind, "launcher": config.__name__, "pods": pods}
        try:
            outcome = job.run.wait(900)
        except TimeoutError:
            return {**result, "right": False, "load": os.getloadavg()[0], "error": job.logs()[-3000:]}
        result["load"] = os.getloadavg()[0]
        if outcome.succeeded or seed % 2:
            return {**result, "right": outcome.succeeded == bool(seed % 2), "error": str(outcome.error)[:3000]}
        code, words = _CAUSES.get(kind, ("RankHung", ""))
        summary = outcome.error.message.partition("\n")[0]
        right = summary.startswith(f"rank {special} on pod {job.pods()[special // slots].name} ")
        right &= outcome.error.code == code and words in summary
        began = max((float(file.read_text()) for file in jobs.shared.glob("began-*")), default=math.nan)
        stored = os.path.getmtime(f"{outcome.attempts[0].output_prefix.removeprefix('file://')}/error.pb")
        result["error"] = f"{outcome.error.code}: {outcome.error.message[:3000]}"
        if kind != "finally":  # That exception need not wait for the limit.
            result["late"] = stored - began - (inputs["seconds"] if is_platforms else limit)
        return {**result, "right": right and not math.isnan(began)}


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.option("--count", default=100, help="Of each: hangs and healthy jobs.")
@click.option("--parallel", default=3, help="Jobs at once. More of them than cores load the CPU.")
@click.option("--limit", default=2.0, help="The `hang` limit. Healthy phases last three times as long.")
@click.option("--results", type=click.Path(path_type=Path), help="One line of JSON for each job.")
@click.option("--resume", is_flag=True, help="Count the seeds in --results, instead of running them again.")
@click.option("--kind", "kinds", multiple=True, type=click.Choice([*HANGS, *HEALTHY]), help="Only these. Repeatable.")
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
    if late := sorted(result["late"] for result in done if result["right"] and "late" in result):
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

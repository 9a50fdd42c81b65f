"""Runs every benchmark, or those that are named, as `make bench` does.

Those that count outcomes come first, side by side. Those that time something follow one at a time, once the machine is
quiet. Each one's output is also kept in build/bench/. Exits with 1 if any fails, misses a target or cannot run.
"""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import click
import kit
import psutil

OUTPUT = kit.ROOT / "build/bench"
SAMPLES = "build/bench/samples.json"
QUIET_PERCENT = 10


class Benchmark(NamedTuple):
    name: str
    command: str
    most_minutes: int = 15
    needs_root: bool = False


# Each row runs from left to right, and all rows at once.
OUTCOMES = (
    [Benchmark("soak", "soak.py", 120, needs_root=True)],
    [Benchmark("failover", "failover.py", 30, needs_root=True), Benchmark("hangs", "hangs.py jobs", 120)],
    [Benchmark("agent", "watching.py agent", 45)],
    [
        Benchmark("coordinator", "coordinator.py"),
        Benchmark("simulate", "simulate.py", 45),
        Benchmark("restarts", "restarts.py", 45),
        Benchmark("drills", "drills.py", 45),
        Benchmark("bundle-race", "bundle_race.py", 45),
    ],
)
TIMES = (
    Benchmark("restart-time", f"restart_time.py --json {SAMPLES}"),
    Benchmark("useful-time", f"useful_time.py --json {SAMPLES}", 20),
    Benchmark("saving", "saving.py"),
    Benchmark("steps", "watching.py steps"),
    Benchmark("peers", f"peers.py --json {SAMPLES}"),
    Benchmark("plot", f"plot.py {SAMPLES} build/bench/performance.png"),
    Benchmark("flyte2", "flyte_versions.py"),
    Benchmark("checkpoints", "checkpoints.py"),
    Benchmark("transfers", "transfers.py"),
    Benchmark("fast-execute", "fast_execute.py"),
    Benchmark("checks", "checks.py"),
    Benchmark("leftovers", "leftovers.py"),
    Benchmark("guard", "hangs.py guard"),
    Benchmark("scale", "scale.py", needs_root=True),
)
GROUPS = {"outcomes": [each.name for row in OUTCOMES for each in row], "times": [each.name for each in TIMES]}


def run(benchmark):
    """Its name, what went wrong if anything did, and the seconds that it took."""
    if benchmark.needs_root and os.getuid():
        return benchmark.name, "not run, since it needs root", 0
    script, *arguments = benchmark.command.split()
    limit = ["timeout", "--foreground", "--signal=INT", "--kill-after=60", f"{benchmark.most_minutes}m"]
    command, began = [*limit, sys.executable, "-u", f"benchmarks/{script}", *arguments], time.monotonic()
    click.echo(f"==> {benchmark.name}: python benchmarks/{benchmark.command}")
    with (
        (OUTPUT / f"{benchmark.name}.txt").open("wb", buffering=0) as file,
        subprocess.Popen(command, cwd=kit.ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process,
    ):
        for line in process.stdout:
            file.write(line)
            click.echo(f"[{benchmark.name}] {line.decode(errors='replace')}", nl=False)
    problems = {0: None, 124: f"stopped after {benchmark.most_minutes} minutes"}
    return benchmark.name, problems.get(process.returncode, "failed, or missed a target"), time.monotonic() - began


def becomes_quiet(seconds, patience):
    click.echo(f"==> Waiting until the CPUs have been under {QUIET_PERCENT}% busy for {seconds} s")
    quiet_since = began = time.monotonic()
    while time.monotonic() < quiet_since + seconds:
        if psutil.cpu_percent(min(5, seconds)) > QUIET_PERCENT:
            quiet_since = time.monotonic()
            if quiet_since > began + patience:
                return False
    return True


@click.command(help=__doc__)
@click.option("--quiet-for", type=click.IntRange(min=0), default=30, help="Seconds of quiet before anything is timed.")
@click.option("--patience", type=click.IntRange(min=0), default=60, help="Minutes to wait for that at most.")
@click.argument("names", nargs=-1, type=click.Choice([*GROUPS, *GROUPS["outcomes"], *GROUPS["times"]]))
def main(quiet_for, patience, names):
    chosen = {each for name in names or GROUPS for each in GROUPS.get(name, [name])}
    OUTPUT.mkdir(parents=True, exist_ok=True)
    if chosen >= set(GROUPS["times"]):
        (kit.ROOT / SAMPLES).unlink(missing_ok=True)
    with ThreadPoolExecutor(len(OUTCOMES)) as pool:
        rows = pool.map(lambda row: [run(each) for each in row if each.name in chosen], OUTCOMES)
        results = [result for row in rows for result in row]
    timed = [each for each in TIMES if each.name in chosen]
    was_quiet = not timed or becomes_quiet(quiet_for, 60 * patience)
    results += map(run, timed)

    lines = [f"{name:14}{seconds / 60:5.1f} min  {problem or 'passed'}" for name, problem, seconds in results]
    if not was_quiet:
        lines.append(f"The machine was still busy after {patience} minutes, so the times are in doubt.")
    (OUTPUT / "summary.txt").write_text("\n".join(lines) + "\n")
    click.echo("\n".join([f"==> Summary. Each one's output is in {OUTPUT}", *lines]))
    sys.exit(any(problem for _, problem, _ in results))


if __name__ == "__main__":
    main()

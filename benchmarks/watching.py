"""What being watched costs a job.

\b
python benchmarks/watching.py steps [--steps 5000]
python benchmarks/watching.py agent [--minutes 30]

Exits with 1 if a target is missed.
"""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import click
import figures
import psutil
from contenders import Run, on_s3, store_option
from figures import at_most, report

RANKS, STEP, PARTS = 2, 0.01, 50
# What a pod does once, after its ranks have started, is no cost of a step.
SETTLING = 12
PAIRS = {"ElasticTorch": "torchrun", "SafeHorovod": "horovodrun"}
# At its default of 1 ms, Horovod's own thread takes more CPU time than the steps do.
QUIET_HOROVOD = {"HOROVOD_CYCLE_TIME": "25"}


def cpu_seconds(pid):
    """To the nanosecond, from the clock that clock_getcpuclockid(3) names. /proc counts in ticks of 10 ms."""
    return time.clock_gettime(~pid << 3 | 2)


def cpu_beside_the_ranks(run):
    seconds = {}
    for pid in {each.pid for each in run.processes()} - {each["pid"] for each in run.events("running")}:
        with contextlib.suppress(OSError):
            seconds[pid] = cpu_seconds(pid)
    return seconds


def cpu_for_each_step(run, first, steps):
    """Seconds of a rank's CPU time for one step, in each of several parts of so many steps."""
    size = max(1, steps // PARTS // run.wait_for("steps", 1)["count"]) * RANKS
    run.wait_for("steps", first + PARTS * size)
    parts = [run.events("steps")[first + part * size :][:size] for part in range(PARTS)]
    return [sum(each["cpu"] for each in part) / sum(each["count"] for each in part) for part in parts]


def measure_steps(ours, bare, steps):
    """What the launcher's processes take counts only in the watched job."""
    with contextlib.ExitStack() as stack:
        runs = {
            title: stack.enter_context(Run(name, f"bare_steps.py {STEP} {place / 3}", 1, RANKS, **QUIET_HOROVOD))
            for place, (title, name) in enumerate({bare: bare, ours: ours, f"{bare} again": bare}.items())
        }
        for run in runs.values():
            run.wait_for_round(0)
        time.sleep(SETTLING)
        firsts = {title: len(run.events("steps")) for title, run in runs.items()}
        began, before = time.monotonic(), cpu_beside_the_ranks(runs[ours])
        samples = {title: cpu_for_each_step(run, firsts[title], steps) for title, run in runs.items()}
        spent = sum(cpu - before.get(pid, 0) for pid, cpu in cpu_beside_the_ranks(runs[ours]).items())
        cores = spent / (time.monotonic() - began)
    return {**samples, ours: [cpu + cores * STEP / RANKS for cpu in samples[ours]]}, cores


@click.group(help=__doc__)
@store_option
def main(store):
    click.get_current_context().with_resource(on_s3(store))


@main.command()
@click.option("--steps", type=click.IntRange(min=100), default=5000, help="How many are counted in each job.")
def steps(steps):
    """The CPU time that all of a pod's processes add to a step of 10 ms, as if the ranks had to wait for all of it.

    The step's arithmetic is a sleep, since its CPU time would vary by more than is sought. One watched job and two
    unwatched ones run at once. The second of those shows the method's noise.
    """
    with figures.table():
        for ours, bare in PAIRS.items():
            samples, cores = measure_steps(ours, bare, steps)
            report("All processes but the ranks", "% of a core", {ours: [100 * cores]})
            report("CPU time of a step", "µs", {name: [1e6 * cpu for cpu in each] for name, each in samples.items()})
            ratios = {
                name: [1 + (cpu - base) / STEP for cpu, base in zip(samples[name], samples[bare], strict=True)]
                for name in (ours, f"{bare} again")
            }
            targets = {ours: at_most(1.01), f"{bare} again": figures.within(0.995, 1.005)}
            report(f"A step of 10 ms, over that of {bare}", "x", ratios, targets)


@main.command()
@click.option("--minutes", type=click.IntRange(min=1), default=30)
def agent(minutes):
    """The agent's CPU time and memory, in each minute of a healthy job."""

    def measure(run):
        run.wait_for_round(0)
        time.sleep(SETTLING)
        process, shares, sizes = psutil.Process(run.pods[0].pid), [], []
        for _ in range(minutes):
            before = cpu_seconds(process.pid)
            time.sleep(60)
            shares.append(100 * (cpu_seconds(process.pid) - before) / 60)
            sizes.append(process.memory_info().rss / 1e6)
        if run.pods[0].poll() is not None or len(run.events("running")) > RANKS:
            raise click.ClickException(f"{run.name} did not run on undisturbed:\n{run.log()}")
        return shares, sizes

    with figures.table(), contextlib.ExitStack() as stack, ThreadPoolExecutor() as pool:
        runs = [stack.enter_context(Run(name, "all_reduce.py forever", 1, RANKS, **QUIET_HOROVOD)) for name in PAIRS]
        shares, sizes = (dict(zip(PAIRS, part, strict=True)) for part in zip(*pool.map(measure, runs), strict=True))
        report(f"Agent's CPU in each of {minutes} minutes", "% of a core", shares, dict.fromkeys(PAIRS, at_most(1)))
        report(f"Agent's memory in each of {minutes} minutes", "MB", sizes, dict.fromkeys(PAIRS, at_most(50)))


if __name__ == "__main__":
    main()

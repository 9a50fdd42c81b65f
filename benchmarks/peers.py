"""This package and its peers, in turns, in one run. NVRx and DLRover take part if their launchers are on PATH.

python benchmarks/peers.py [--runs 5] [--json FILE] [--store s3] [start] [memory] [restart] [steps] [goodput] [agent]
python benchmarks/peers.py --against OTHER_CHECKOUT

Exits with 1 if a target is missed.
"""

import contextlib
import itertools
import json
import os
import random
import signal
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click
import psutil
from contenders import OPTIONAL_PEERS, Run, on_s3

from registration import variables_for_plugin

CRASH_INTERVAL = 30
SLICE, SLICES = 0.5, 15
FIGURES, MISSED = {}, []
NO_SLOWER = 1.1  # What is left is the noise of a few runs.


def report(measure, unit, samples, targets):
    """`targets` maps one of ours to its peer and the highest ratio that meets the target."""
    FIGURES[measure] = samples
    medians = {name: statistics.median(values) for name, values in samples.items()}
    for name, values in samples.items():
        verdict = ""
        if name in targets:
            peer, highest = targets[name]
            ratio = medians[name] / medians[peer]
            verdict = f"{ratio:.3f} x {peer}; target {highest}: {'met' if ratio <= highest else 'MISSED'}"
            if ratio > highest:
                MISSED.append(f"{measure}: {name}")
        spread = f"{min(values):.4g} to {max(values):.4g}"
        click.echo(f"| {measure} | {name} | {medians[name]:.4g} {unit} | {spread} | {verdict} |")


def in_turns(runs, names, measure):
    samples = {name: [] for name in names}
    for _ in range(runs):
        for name in list(samples):
            try:
                samples[name].append(measure(name))
            except RuntimeError as error:
                if name not in OPTIONAL_PEERS:
                    raise
                click.echo(f"Leaving out {error}", err=True)
                del samples[name]
    return samples


def part(samples, index):
    return {name: [value[index] for value in values] for name, values in samples.items()}


def start(runs):
    def measure(name):
        with Run(name, "start") as run:
            exited = run.wait_for_exit()
            return run.wait_for("reduced", 4)["time"] - run.began, exited - run.wait_for("returning", 4)["time"]

    names = ["ElasticTorch", "SafeHorovod", "stock Elastic", "stock Horovod", "torchrun", *OPTIONAL_PEERS]
    samples = in_turns(runs, names, measure)
    targets = {"ElasticTorch": ("stock Elastic", 0.5), "SafeHorovod": ("stock Horovod", 0.6)}
    report("Start, 4 ranks", "s", part(samples, 0), targets)
    report("Return to exit", "s", part(samples, 1), dict.fromkeys(targets, ("stock Elastic", 0.5)))


def memory(runs):
    def measure(name):
        with Run(name, "train", ranks=8) as run:
            started = run.wait_for("reduced", 8)["time"] - run.began
            run.wait_for("step", 20)
            return started, sum(process.memory_full_info().pss for process in run.processes()) / 1e6

    samples = in_turns(runs, ["ElasticTorch", "stock Elastic"], measure)
    report("Start, 8 ranks", "s", part(samples, 0), {"ElasticTorch": ("stock Elastic", 0.3)})
    report("Memory (PSS), 8 ranks", "MB", part(samples, 1), {"ElasticTorch": ("stock Elastic", 0.5)})


def restart(runs):
    for pods in (1, 2):

        def measure(name, pods=pods):
            with Run(name, "crash", pods, 4 // pods) as run:
                return run.wait_for("reduced", 8)["time"] - run.wait_for("killed", 1)["time"]

        names = ["ElasticTorch", "SafeHorovod", "torchrun", *(OPTIONAL_PEERS if pods == 1 else [])]
        targets = {"ElasticTorch": ("torchrun", 0.25), "SafeHorovod": ("torchrun", 0.5)}
        report(f"Restart, {pods} x {4 // pods} ranks", "s", in_turns(runs, names, measure), targets)


def step_times(names, batch):
    """Both jobs live at once and are thawed in turns, since a machine's speed drifts by more than the 1% sought."""

    def signal_all(processes, number):
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def count(run):
        return int.from_bytes((run.directory / "steps-0").read_bytes(), "little")

    with contextlib.ExitStack() as stack:
        jobs = []
        for name in names:
            run = stack.enter_context(Run(name, "steps", ranks=2, BENCH_BATCH=batch))
            run.wait_for("warm", 2)
            signal_all(processes := run.processes(), signal.SIGSTOP)
            jobs.append((run, processes, count(run), []))
        for _ in range(SLICES):
            for _, processes, _, seconds in jobs:
                signal_all(processes, signal.SIGCONT)
                began = time.monotonic()
                time.sleep(SLICE)
                seconds.append(time.monotonic() - began)
                signal_all(reversed(processes), signal.SIGSTOP)
        return [1000 * sum(seconds) / (count(run) - before) for run, _, before, seconds in jobs]


def in_both_orders(names, batch):
    """The job that starts first can be 5% slower, even when both are the same."""
    forth, back = step_times(names, batch), step_times(names[::-1], batch)[::-1]
    return [statistics.geometric_mean(times) for times in zip(forth, back, strict=True)]


def steps(runs):
    for ours, bare, batch in (("ElasticTorch", "torchrun", "1024"), ("SafeHorovod", "horovodrun", "512")):
        pairs = [in_both_orders([ours, bare], batch) for _ in range(runs)]
        report(f"Step time, against {bare}", "ms", dict(zip([ours, bare], zip(*pairs, strict=True), strict=True)), {})
        ratios = [watched / unwatched for watched, unwatched in pairs]
        report(f"Step time over that of {bare}, pair by pair; target 1.01", "x", {ours: ratios}, {})
        if statistics.median(ratios) > 1.01:
            MISSED.append(f"Step time: {ours}")


def goodput(runs):
    """The share of the time that goes into steps, for code that loses no step in a crash."""
    names = ["ElasticTorch", "SafeHorovod", "stock Elastic", "torchrun", *OPTIONAL_PEERS]
    chance = random.Random(0)

    def measure(name):
        with Run(name, "train") as run:
            began = run.wait_for("step", 1)["time"]
            for crash in range(runs):
                run.wait_for("reduced", 4 * (crash + 1))
                time.sleep(max(0.0, began + crash * CRASH_INTERVAL + 2 - time.monotonic()))
                os.kill(chance.choice(run.events("reduced")[-4:])["pid"], signal.SIGKILL)
            time.sleep(max(0.0, began + runs * CRASH_INTERVAL - time.monotonic()))
            pairs = itertools.pairwise(run.events("step"))
            useful = sum(later["time"] - earlier["time"] for earlier, later in pairs if later["pid"] == earlier["pid"])
            return 100 * useful / (time.monotonic() - began)

    samples = in_turns(1, names, measure)
    report(f"Useful time, {runs} crashes {CRASH_INTERVAL} s apart", "%", samples, {})


def agent(minutes):
    def measure(name):
        with Run(name, "train", ranks=2) as run:
            run.wait_for("step", 100)
            process, shares, sizes = psutil.Process(run.pods[0].pid), [], []
            for _ in range(minutes):
                before = sum(process.cpu_times()[:2])
                time.sleep(60)
                shares.append(100 * (sum(process.cpu_times()[:2]) - before) / 60)
                sizes.append(process.memory_info().rss / 1e6)
            return shares, sizes

    names = ["ElasticTorch", "SafeHorovod"]
    with ThreadPoolExecutor() as pool:
        samples = dict(zip(names, pool.map(measure, names), strict=True))
    report(f"Agent's CPU in each of {minutes} minutes", "% of a core", {n: s[0] for n, s in samples.items()}, {})
    report(f"Agent's memory in each of {minutes} minutes", "MB", {n: s[1] for n, s in samples.items()}, {})


def against(runs, checkout):
    """Start and restart, both from one job, with this checkout's plugin and with another's."""
    for name in ("ElasticTorch", "SafeHorovod"):
        roots = {name: Path(__file__).resolve().parents[1], (other := f"{name} of the other"): checkout}

        def measure(contender, name=name, roots=roots):
            with (
                tempfile.TemporaryDirectory() as scratch,
                Run(name, "crash", **variables_for_plugin(roots[contender] / "plugins", Path(scratch))) as run,
            ):
                started = run.wait_for("reduced", 4)["time"] - run.began
                return started, run.wait_for("reduced", 8)["time"] - run.wait_for("killed", 1)["time"]

        samples = in_turns(runs, roots, measure)
        for index, title in enumerate(("Start", "Restart")):
            report(f"{title} of {name}, 4 ranks", "s", part(samples, index), {name: (other, NO_SLOWER)})


MEASURES = {measure.__name__: measure for measure in (start, memory, restart, steps, goodput, agent)}


@click.command(help=__doc__)
@click.option("--runs", type=click.IntRange(min=1), default=5, help="Runs of each contender; for goodput, crashes.")
@click.option("--minutes", type=click.IntRange(min=1), default=30, help="How long the agent is watched.")
@click.option("--json", "json_file", type=click.Path(path_type=Path), help="Add every sample to this file.")
@click.option("--store", type=click.Choice(["local", "s3"]), default="local", help="s3 is an emulator on loopback.")
@click.option(
    "--against",
    "checkout",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    help="Compare start and restart with the plugin in this other checkout, in place of the peers.",
)
@click.argument("measures", nargs=-1, type=click.Choice(list(MEASURES)))
def main(runs, minutes, json_file, store, checkout, measures):
    if checkout and not (checkout / "plugins/flytekitplugins/multigpu").is_dir():
        raise click.BadParameter(f"{checkout} holds no plugins/flytekitplugins/multigpu.", param_hint="--against")
    if store == "s3":
        click.get_current_context().with_resource(on_s3())
    click.echo(f"{os.cpu_count()} cores\n\n| Measure | Contender | Median | Range | Ratio |\n|---|---|---|---|---|")
    if checkout:
        against(runs, checkout)
    for name in measures or ([] if checkout else MEASURES):
        MEASURES[name](minutes if name == "agent" else runs)
        if json_file:
            earlier = {}
            with contextlib.suppress(FileNotFoundError):
                earlier = json.loads(json_file.read_text())
            json_file.write_text(json.dumps({**earlier, **FIGURES}))
    if MISSED:
        raise click.ClickException(f"Targets were missed. {'; '.join(MISSED)}")


if __name__ == "__main__":
    main()

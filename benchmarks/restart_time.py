"""From a rank's SIGKILL to the next optimizer step of all 4 ranks, in real training code, against torchrun.

\b
python benchmarks/restart_time.py [--crashes 3] [ddp] [gpt2]

Each contender builds its model anew after a crash, and none loads a checkpoint. NVRx and DLRover take part in `ddp`,
with one crash, if their launchers are on PATH. Exits with 1 if a target is missed.
"""

import click
import figures
from contenders import OPTIONAL_PEERS, Run, on_s3, store_option

TITLES = {"ddp": "DDP with Adam", "gpt2": "a Transformers model"}
TARGET = 0.15


@click.command(help=__doc__)
@click.option("--crashes", type=click.IntRange(min=1), default=3)
@click.option("--after", type=click.FloatRange(min=0), default=20, help="Seconds of training before the first crash.")
@figures.json_option
@store_option
@click.argument("workloads", nargs=-1, type=click.Choice(list(TITLES)))
def main(crashes, after, json_file, store, workloads):
    with on_s3(store), figures.table(json_file):
        for workload in workloads or TITLES:
            with Run("ElasticTorch", f"{workload}.py") as run:
                samples = {"ElasticTorch": run.restart_times(1, after) + run.restart_times(crashes - 1, after=3)}
            for peer in ("torchrun", *(OPTIONAL_PEERS if workload == "ddp" else ())):
                try:
                    with Run(peer, f"{workload}.py") as run:
                        # These prepare nothing while the job trains, so a longer wait would change nothing.
                        samples[peer] = run.restart_times(crashes if peer == "torchrun" else 1, after=1)
                except RuntimeError as error:
                    if peer not in OPTIONAL_PEERS:
                        raise
                    click.echo(f"Leaving out {error}", err=True)
            targets = {"ElasticTorch": figures.times(TARGET, "torchrun")}
            figures.report(f"Restart, {TITLES[workload]}", "s", samples, targets)


if __name__ == "__main__":
    main()

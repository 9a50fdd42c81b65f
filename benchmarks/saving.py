"""The share of training time that saving takes, with `checkpoints.steps` and with the Trainer under `auto_resume`.

\b
python benchmarks/saving.py [--seconds 60] [loop] [trainer]

It is the time between one step's end and the next one's start, less the same where nothing saves. The first seconds are
left out, since they hold what happens only once. Exits with 1 if the target is missed.
"""

import itertools
import statistics
import time

import click
import figures
from contenders import Run, on_s3, store_option

NEVER = 10**9
# The contender and its script, with saving and without.
CASES = {
    "loop": (("ElasticTorch", "ddp.py steps"), ("ElasticTorch", "ddp.py")),
    "trainer": (("ElasticTorch, auto_resume", f"trainer.py {NEVER}"), ("ElasticTorch", f"trainer.py {NEVER}")),
}
TARGET = 1
SETTLING = 3


def watch(contender, script, seconds):
    """The gaps between steps, the time that all took, and how many checkpoints reached the store."""
    with Run(contender, script, ranks=2) as run:
        began = run.wait_for_round(0) + SETTLING
        time.sleep(SETTLING + seconds)
        run.wait_for("step", len(run.events("step")) + 1)
        steps = [step for step in run.events("step") if step["time"] > began]
        stored = [uri for uri in run.stored() if "/manifests/" in uri]
    gaps = [after["began"] - before["time"] for before, after in itertools.pairwise(steps)]
    return gaps, steps[-1]["time"] - steps[0]["time"], len(stored)


@click.command(help=__doc__)
@click.option("--seconds", type=click.FloatRange(min=5), default=60)
@figures.json_option
@store_option
@click.argument("cases", nargs=-1, type=click.Choice(list(CASES)))
def main(seconds, json_file, store, cases):
    with on_s3(store), figures.table(json_file):
        shares, pauses, every_step = {}, {}, {}
        for case in cases or CASES:
            saving, plain = CASES[case]
            plain_gaps = watch(*plain, seconds / 5)[0]
            gaps, took, stored = watch(*saving, seconds)
            if not stored:
                raise click.ClickException(f"The {case} stored no checkpoint in {seconds:g} s.")
            shares[case] = [100 * (statistics.mean(gaps) - statistics.mean(plain_gaps)) * len(gaps) / took]
            usual = statistics.median(gaps)
            every_step[case] = [1e6 * (usual - statistics.median(plain_gaps))]
            pauses[case] = [1000 * gap for gap in gaps if gap > usual + 0.005] or [0]
        figures.report("Saving, of training time", "%", shares, dict.fromkeys(shares, figures.at_most(TARGET)))
        figures.report("Pauses of over 5 ms", "ms", pauses)
        figures.report("Of that, added to every step", "µs", every_step)
        figures.report("Number of pauses", "", {case: [sum(map(bool, each))] for case, each in pauses.items()})


if __name__ == "__main__":
    main()

"""Whole jobs under seeded faults, on a virtual clock. Fails on a broken invariant.

\b
python benchmarks/simulate.py [--faults 10000] [--first-seed 0]
"""

import itertools
from collections import Counter

import click
import kit  # noqa: F401

from virtual_faults import one_at_a_time, overlapping


@click.command(help=__doc__)
@click.option("--faults", default=10_000)
@click.option("--first-seed", default=0)
def main(faults, first_seed):
    for scenario, share in ((one_at_a_time, 0.3), (overlapping, 0.7)):
        injected, endings, leads = Counter(), Counter(), 0
        for seed in itertools.count(first_seed):
            try:
                job = scenario(seed)
            except AssertionError as error:
                raise click.ClickException(f"{scenario.__name__}({seed}): {error}") from error
            injected += job.faults
            endings[job.error.code if job.error else "success"] += 1
            leads += len(job.leads)
            if injected.total() >= share * faults:
                break
        print(f"{scenario.__name__}: {injected.total()} faults in {endings.total()} jobs, with {leads} leads")
        for name, counts in (("faults", injected), ("endings", endings)):
            print(f"  {name}: {', '.join(f'{count} {kind}' for kind, count in counts.most_common())}")


if __name__ == "__main__":
    main()

"""Prints samples as rows of a table, holds them against their targets, and keeps them for plot.py."""

import contextlib
import json
import os
import statistics

import click

_SAMPLES, _MISSED = {}, []
json_option = click.option(
    "--json", "json_file", type=click.Path(dir_okay=False), help="Add every sample to this file, for plot.py."
)


@contextlib.contextmanager
def table(json_file=None):
    """Fails at its end if a row has missed its target."""
    click.echo(f"{os.cpu_count()} cores\n\n| Measure | Contender | Median | Range | Target |\n|---|---|---|---|---|")
    try:
        yield
    finally:
        if json_file:
            add_to(json_file, _SAMPLES)
    if _MISSED:
        raise click.ClickException(f"Targets were missed. {'; '.join(_MISSED)}")


def add_to(json_file, samples):
    with contextlib.suppress(FileNotFoundError), open(json_file) as file:
        samples = {**json.load(file), **samples}
    with open(json_file, "w") as file:
        json.dump(samples, file)


def report(measure, unit, samples, targets=None):
    """`targets` has, for some contenders, one of the functions below."""
    _SAMPLES[measure] = samples
    medians = {name: statistics.median(values) for name, values in samples.items()}
    for name, values in samples.items():
        verdict = ""
        if target := (targets or {}).get(name):
            is_met, words = target(medians[name], medians)
            verdict = f"{words}: {'met' if is_met else 'MISSED'}"
            if not is_met:
                _MISSED.append(f"{measure}: {name}")
        spread = f"{min(values):.5g} to {max(values):.5g}" if len(values) > 1 else ""
        click.echo(f"| {measure} | {name} | {medians[name]:.5g} {unit} | {spread} | {verdict} |")


def times(highest, peer):
    return lambda own, of: (own <= highest * of[peer], f"{own / of[peer]:.3f} x {peer}; at most {highest}")


def at_most(highest):
    return lambda own, _: (own <= highest, f"at most {highest}")


def at_least(lowest):
    return lambda own, _: (own >= lowest, f"at least {lowest}")


def within(lowest, highest):
    return lambda own, _: (lowest <= own <= highest, f"{lowest} to {highest}")

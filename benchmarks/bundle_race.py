"""One pod, 8 ranks and a bundle of 2,000 files: SafeHorovod, and beside it the stock order, in which each rank unpacks.

python benchmarks/bundle_race.py [--runs 20] [--stock-runs 5]
"""

import base64
import random
import re
import shutil
import tempfile
from pathlib import Path

import click
from contenders import CONTENDERS, Run, container_command, horovodrun, without_the_plugin

FILES, FILE_SIZE, RANKS = 2_000, 25_000, 8


def write_files(code):
    chance = random.Random(0)
    for index in range(FILES):
        path = code / f"package{index // 50}" / f"module{index}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(base64.b16encode(chance.randbytes(FILE_SIZE // 2)))


def with_new_prefixes(command, scratch):
    """The archive is made once, and each run gets its own output prefixes, cache and destination."""
    prefixes = re.compile(f"^{re.escape(str(scratch))}/(?=out|raw)")
    return lambda directory, *_: [[prefixes.sub(f"{directory}/", word) for word in command]]


def attempt(contender):
    with Run(contender, "all_reduce.py", ranks=RANKS) as run:
        status, log = run.pods[0].wait(), (run.directory / "log").read_text()
        whole = [path.stat().st_size for path in run.directory.glob("pod-0/package*/*.py")] == [FILE_SIZE] * FILES
        passed = status == 0 and whole and len(run.events("returning")) == RANKS
        return passed and (run.directory / "out" / "outputs.pb").exists(), log


@click.command(help=__doc__)
@click.option("--runs", type=click.IntRange(min=1), default=20)
@click.option("--stock-runs", type=click.IntRange(min=1), default=5)
def main(runs, stock_runs):
    with tempfile.TemporaryDirectory() as name:
        ours, stock = Path(name, "ours"), Path(name, "stock")
        write_files(ours / "code")
        shutil.copytree(ours, stock)
        imports, config = "from flytekitplugins.multigpu import SafeHorovod", f"SafeHorovod(nproc_per_node={RANKS})"
        call = without_the_plugin(["all_reduce.py"])
        CONTENDERS["ours"] = with_new_prefixes(container_command(ours, imports, config, call), ours)
        CONTENDERS["stock"] = with_new_prefixes([*horovodrun(RANKS), *container_command(stock, "", None, call)], stock)
        our_results = [attempt("ours") for _ in range(runs)]
        stock_results = [attempt("stock") for _ in range(stock_runs)]
    passed = sum(passed for passed, _ in our_results)
    once = sum(re.findall(r"Code bundle .*: (.*)\.", log) == ["downloaded, extracted"] for _, log in our_results)
    click.echo(f"SafeHorovod: {passed} of {runs} passed, {once} with one download and one extraction.")
    survived, in_tar = sum(passed for passed, _ in stock_results), sum("tar: " in log for _, log in stock_results)
    click.echo(f"Stock order: {survived} of {stock_runs} passed, {in_tar} failed in tar.")
    if min(passed, once) < runs:
        raise click.ClickException("SafeHorovod did not pass every run.")


if __name__ == "__main__":
    main()

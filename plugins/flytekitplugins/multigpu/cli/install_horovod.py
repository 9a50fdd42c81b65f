"""`flyte-multigpu install-horovod`."""

from __future__ import annotations

import signal
import time
from pathlib import Path

import click

from ..horovod_build import HorovodBuildError, install_horovod


@click.command("install-horovod")
@click.option(
    "--cache-dir",
    type=click.Path(file_okay=False, path_type=Path),
    help="Where wheels and logs are kept.  [default: ~/.cache/flyte-multigpu]",
)
@click.option(
    "--source",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Horovod's source package, instead of a download.",
)
@click.option("--jobs", type=click.IntRange(min=1), help="Compilers to run at once.  [default: by cores and memory]")
@click.option("--rebuild", is_flag=True, help="Build even if a fitting Horovod is installed or cached.")
@click.option("--require-nccl", is_flag=True, help="Fail rather than build without NCCL.")
def command(cache_dir: Path | None, source: Path | None, jobs: int | None, rebuild: bool, require_nccl: bool) -> None:
    """Build Horovod for the installed torch, install it, and prove it with an all-reduce."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the compilers are stopped too.
    started = time.monotonic()
    try:
        outcome = install_horovod(
            say=click.echo, cache_dir=cache_dir, source=source, jobs=jobs, rebuild=rebuild, require_nccl=require_nccl
        )
    except HorovodBuildError as error:
        raise click.ClickException(str(error)) from error
    click.echo(f"Horovod is ready: {outcome.value} ({time.monotonic() - started:.0f} s).")

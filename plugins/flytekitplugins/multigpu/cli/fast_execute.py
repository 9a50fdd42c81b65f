"""`flyte-multigpu fast-execute`."""

from __future__ import annotations

import logging
import os
import signal

import click

from ..bundle import BundleError, FastExecute, install
from ..bundle.fast_execute import import_path_with


@click.command("fast-execute", context_settings={"allow_interspersed_args": False})
@click.option("--additional-distribution", "uri", metavar="URI", help="The code bundle's address.")
@click.option("--dest-dir", metavar="DIR", help="Where to unpack it.  [default: the working directory]")
@click.argument("argv", metavar="-- COMMAND...", nargs=-1, required=True, type=click.UNPROCESSED)
def command(uri: str | None, dest_dir: str | None, argv: tuple[str, ...]) -> None:
    """Unpack a code bundle through the cache, then run COMMAND. Safe from many processes at once."""
    _log_to_stderr()
    environ, arguments = dict(os.environ), list(argv)
    if uri is not None:
        step = FastExecute(uri, dest_dir)
        try:
            environ.update(step.environment(install(uri, dest_dir), environ))
        except BundleError as error:
            raise click.ClickException(f"BundleError: {error}") from None
        arguments = step.command(arguments)
    elif dest_dir is not None:
        environ.update(import_path_with(os.path.realpath(os.path.expanduser(dest_dir)), environ))
    _become(arguments, environ)


def _log_to_stderr() -> None:
    logger = logging.getLogger("flytekitplugins.multigpu.bundle")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False


def _become(arguments: list[str], environ: dict[str, str]) -> None:
    """Replaces this process, so that signals and the exit status need no relay."""
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(arguments[0], arguments, environ)
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else "it has no name"
        click.echo(f"Error: {arguments[0]!r} cannot be run ({reason}). Check that the image has it on PATH.", err=True)
        raise SystemExit(127 if isinstance(error, FileNotFoundError) else 126) from None

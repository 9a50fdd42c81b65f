"""`flyte-multigpu cache`."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator

import click

from ..bundle import BundleError
from ..bundle.cache import Cache
from ..bundle.entry import DamagedEntry
from ..bundle.settings import CACHE_DIR, CACHE_MAX_SIZE, BundleSettings, format_size, parse_size
from ..system.wording import aligned


@click.group("cache")
def command() -> None:
    """Inspect and trim this user's cache of code bundles."""


@contextlib.contextmanager
def _cache() -> Iterator[tuple[Cache, BundleSettings]]:
    try:
        settings = BundleSettings.from_environ(os.environ)
        yield Cache.at(settings.cache_dir), settings
    except BundleError as error:
        raise click.ClickException(str(error)) from None
    except BrokenPipeError:
        raise
    except OSError as error:
        raise click.ClickException(f"{error}. Check the directory that {CACHE_DIR} names.") from None


@command.command("list")
def list_entries() -> None:
    """Show the cached bundles, the most recently used first."""
    with _cache() as (cache, settings):
        entries = cache.usage()
        rows = [("SHA-256", f"{'SIZE':>10}", "ENTRIES", "LAST USED", "SOURCE")] if entries else []
        for usage in reversed(entries):
            try:
                entry = cache.read(usage.key, verify=False)
                if entry is None:
                    continue
                entry.close()
                count, source = str(len(entry.members)), entry.source
            except DamagedEntry as damage:
                count, source = "?", f"damaged: {damage}"
            last_used = time.strftime("%Y-%m-%d %H:%M", time.localtime(usage.last_used))
            rows.append((usage.key[:12], f"{format_size(usage.size):>10}", f"{count:>7}", last_used, source))
        for line in aligned(rows):
            click.echo(line)
        total = format_size(sum(usage.size for usage in entries))
        click.echo(f"{len(entries)} cached, {total} of {format_size(settings.cache_max_size)}, in {cache.directory}")


@command.command()
@click.option("--remove", is_flag=True, help="Remove the damaged entries.")
def verify(remove: bool) -> None:
    """Check every entry's owner and checksum. Exits with 1 if a damaged one remains."""
    sound = remaining = 0
    with _cache() as (cache, _):
        for usage in cache.usage():
            try:
                if entry := cache.read(usage.key):
                    entry.close()
                    sound += 1
            except DamagedEntry as damage:
                removed = remove and cache.evict(usage.key)
                remaining += not removed
                click.echo(f"{usage.key[:12]} is damaged: {damage}.{' Removed.' if removed else ''}")
    click.echo(f"{sound} sound, {remaining} damaged.")
    if remaining:
        click.echo("A damaged entry is rebuilt at its next use; --remove frees its space now.")
        raise SystemExit(1)


@command.command()
@click.option("--max-size", type=parse_size, metavar="SIZE", help=f"Such as 500M or 2Gi.  [default: {CACHE_MAX_SIZE}]")
@click.option("--all", "everything", is_flag=True, help="Remove every entry that is not in use.")
def prune(max_size: int | None, everything: bool) -> None:
    """Remove the least recently used entries, down to a size. Entries in use stay."""
    if everything and max_size is not None:
        raise click.UsageError("Give either --all or --max-size.")
    with _cache() as (cache, settings):
        evicted = cache.prune(0 if everything else settings.cache_max_size if max_size is None else max_size)
        freed = format_size(sum(usage.size for usage in evicted))
        click.echo(f"{len(evicted)} removed ({freed}), {len(cache.usage())} kept.")

"""Fetch, verify, cache, fill: the steps in order."""

from __future__ import annotations

import contextlib
import logging
import os
from dataclasses import dataclass
from typing import NamedTuple

from . import destination as destinations
from .address import Address
from .cache import Cache
from .entry import DamagedEntry, Entry
from .errors import BadArchive, BundleError, is_disk_full
from .settings import CACHE_DIR, BundleSettings
from .tree import top_level_names

logger = logging.getLogger(__package__)


@dataclass(frozen=True)
class Installed:
    digest: str  # The SHA-256 of the archive's bytes.
    destination: str  # Absolute, with links resolved.
    downloaded: bool  # This call read the archive from its address, be that local or remote.
    extracted: bool  # This call built the cache entry.
    top_level: tuple[str, ...]


class _Obtained(NamedTuple):
    entry: Entry
    downloaded: bool
    extracted: bool


def install(uri: str, dest_dir: str | None) -> Installed:
    """Puts the bundle at `uri` into `dest_dir`, by default the working directory. Raises `BundleError`.

    It returns once the whole tree is there, however many processes call it at once. It has no deadline of its own.
    """
    settings = BundleSettings.from_environ(os.environ)
    address = Address.parse(uri)
    destination = destinations.prepare(dest_dir)
    cache = _open_cache(settings)
    try:
        entry, downloaded, extracted = _obtain_making_room(address, cache, settings)
        with contextlib.closing(entry):
            if extracted:
                with contextlib.suppress(OSError):  # Housekeeping must not fail the task.
                    cache.prune(settings.cache_max_size)
            destinations.fill(destination, entry)
    except BadArchive as error:
        raise BundleError(f"The code bundle {address.shown} cannot be unpacked: {error}", recoverable=False) from None
    except DamagedEntry as damage:
        raise BundleError(
            f"An entry in {cache.directory} changed while in use: {damage}. Run the task again."
        ) from None
    except OSError as error:
        remedy = "The disk is full: free some space, or set" if is_disk_full(error) else "Set"
        raise BundleError(
            f"The code bundle cannot be cached in {cache.directory} ({error.strerror}). "
            f"{remedy} {CACHE_DIR} to a directory on another volume."
        ) from None
    digest = entry.key.removesuffix("-pickle")
    steps = f"{'downloaded' if downloaded else 'no download'}, {'extracted' if extracted else 'from the cache'}"
    logger.info("Code bundle %s (sha256 %s) is in %s: %s.", address.shown, digest[:12], destination, steps)
    top_level = top_level_names(entry.members, destination)
    return Installed(digest, destination, downloaded, extracted, top_level)


def _open_cache(settings: BundleSettings) -> Cache:
    if settings.cache_dir:
        try:
            return Cache.at(settings.cache_dir)
        except BundleError as error:
            logger.warning("%s Until then, this pod uses a cache of its own.", error)
    return Cache.at(None)


def _obtain_making_room(address: Address, cache: Cache, settings: BundleSettings) -> _Obtained:
    try:
        return _obtain(address, cache, settings)
    except OSError as error:
        if not is_disk_full(error):
            raise
    cache.prune(0)
    return _obtain(address, cache, settings)


def _obtain(address: Address, cache: Cache, settings: BundleSettings) -> _Obtained:
    if address.md5 is None:
        return _download(address, cache, settings)  # Only its bytes can say which bundle this is.
    alias = f"md5-{address.md5}{_key_suffix(address)}"
    if hit := _look_up(alias, cache):
        return hit
    with cache.lock(alias):
        if hit := _look_up(alias, cache):
            return hit
        obtained = _download(address, cache, settings)
        cache.remember(alias, obtained.entry.key)
        return obtained


def _look_up(alias: str, cache: Cache) -> _Obtained | None:
    key = cache.resolve(alias)
    entry = cache.use(key) if key else None
    return _Obtained(entry, downloaded=False, extracted=False) if entry else None


def _download(address: Address, cache: Cache, settings: BundleSettings) -> _Obtained:
    # A cache hit needs neither of these, and its time is mostly imports.
    from .fetch import fetch
    from .unpack import unpack_pickle, unpack_tar

    unpack = unpack_pickle if address.is_pickle else unpack_tar
    with fetch(address, cache.directory, settings) as archive:
        key = archive.digest + _key_suffix(address)
        with cache.lock(key):
            if entry := cache.use(key):
                return _Obtained(entry, downloaded=True, extracted=False)
            entry = cache.publish(key, address.shown, lambda writer: unpack(archive.file, writer, settings))
            return _Obtained(entry, downloaded=True, extracted=True)


def _key_suffix(address: Address) -> str:
    return "-pickle" if address.is_pickle else ""

"""Gets an archive's bytes, and checks them against its address."""

from __future__ import annotations

import contextlib
import hashlib
import logging
import os
import stat
import tempfile
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import IO

from ..storage.errors import Refused, StoreError, Unavailable
from ..storage.outage import pauses
from ..storage.store import classified
from .address import Address
from .errors import BadArchive, BundleError
from .remote import read_remote
from .settings import BUNDLE_MAX_SIZE, BundleSettings, format_size

logger = logging.getLogger(__package__)

_FIRST_PAUSE = 0.5
_DEFAULT_ATTEMPTS = 5
# A refusal by one of these may pass, since a pod's credentials can lag its start by seconds.
_BUCKETS = ("s3://", "gs://", "abfs://", "abfss://")


@dataclass(frozen=True)
class Archive:
    file: IO[bytes]
    digest: str


class _Mismatch(BundleError):
    pass


@contextlib.contextmanager
def fetch(address: Address, scratch_dir: str, settings: BundleSettings) -> Iterator[Archive]:
    """Yields a private, verified copy. Raises `BundleError`, `BadArchive`, or `OSError` from the scratch directory."""
    # A file without a name leaves nothing behind a killed process, and nobody can change it after the check.
    with tempfile.TemporaryFile(dir=scratch_dir) as file:
        digest = _download(address, file, settings)
        file.seek(0)
        yield Archive(file, digest)


def _download(address: Address, file: IO[bytes], settings: BundleSettings) -> str:
    attempt, mismatches, attempts = 0, 0, settings.attempts or _DEFAULT_ATTEMPTS
    passing = (Unavailable, Refused) if address.uri.startswith(_BUCKETS) else (Unavailable,)
    waits = pauses(_FIRST_PAUSE)
    while True:
        attempt += 1
        file.seek(0)
        file.truncate()
        try:
            chunks = read_remote(address.uri) if address.local_path is None else _read_local(address.local_path)
            return _copy_verified(chunks, file, address, settings.max_size)
        except _Mismatch:
            mismatches += 1
            if mismatches == 2 or attempt == attempts:  # Twice is no accident of the transfer.
                raise
        except StoreError as error:
            if not isinstance(error, passing) or attempt == attempts:
                raise BundleError(
                    f"The code bundle {address.shown} cannot be fetched ({error}; attempts: {attempt}). Check that "
                    "this pod can reach the store and may read it. If the object is gone, register the task again.",
                    outage=isinstance(error, Unavailable) and settings.attempts is None,
                ) from None
            pause = next(waits)
            logger.warning("Fetching %s failed (%s). Trying again in %.1f s.", address.shown, error, pause)
            time.sleep(pause)


def _read_local(path: str) -> Iterator[bytes]:
    with classified():
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise Refused("it is not a regular file")
        with open(path, "rb") as file:
            while chunk := file.read(2**20):
                yield chunk


def _copy_verified(chunks: Iterable[bytes], file: IO[bytes], address: Address, max_size: int) -> str:
    sha256, md5 = hashlib.sha256(), hashlib.md5(usedforsecurity=False)
    for chunk in chunks:
        if file.tell() + len(chunk) > max_size:
            raise BadArchive(
                f"it is larger than {format_size(max_size)}",
                f"Leave data out with .flyteignore, or raise {BUNDLE_MAX_SIZE}.",
            )
        sha256.update(chunk)
        if address.md5:
            md5.update(chunk)
        file.write(chunk)
    if address.md5 and md5.hexdigest() != address.md5:
        raise _Mismatch(
            f"The code bundle {address.shown} has changed or been damaged since its upload: its MD5 is "
            f"{md5.hexdigest()}, and its address says {address.md5}. Delete the object and register the task again."
        )
    return sha256.hexdigest()

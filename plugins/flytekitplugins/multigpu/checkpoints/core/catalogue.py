"""What is stored at an address, and a copy of it, for someone outside any job. It only reads the store."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from . import files, merging
from .attempts import Attempt
from .format import FLYTE, STEPS, File, Listing, Unusable, root_of
from .resuming import lineage, series_of, trainings_in
from .series import FlyteSeries, Series


@dataclass(frozen=True)
class Entry:
    api: str
    """`steps`, `flyte`, or a training's key."""
    step: int | None
    """Flyte's own API has none."""
    address: str
    listing: Listing | None
    """None for a checkpoint that cannot be used."""


def entries(prefix: str) -> list[Entry]:
    """Each API's newest first. Flyte's saves add up, so an attempt has one entry for them. Raises StoreError."""
    prefixes = lineage(prefix)
    steps, flyte = (kind(Attempt(""), 0, "", Path(tempfile.gettempdir())) for kind in (Series, FlyteSeries))
    found = [
        Entry(STEPS, name.step, root_of(each), listing) for each in prefixes for name, listing in steps.stored_in(each)
    ]
    for key in sorted({key for each in prefixes for key in trainings_in(each)}):
        both = [Series(Attempt(""), 0, "", Path(tempfile.gettempdir()), folder) for folder in series_of(key)]
        for each in prefixes:
            stored = sorted((one for series in both for one in series.stored_in(each)), key=lambda one: -one[0].era)
            found += [Entry(key, name.step, root_of(each), listing) for name, listing in stored]
    for each in filter(lambda each: flyte.names(prefix=each), prefixes):
        listing = flyte.newest_in([each])
        found.append(Entry(FLYTE, None, root_of(each), None if listing.failure else listing))
    return found


def files_of(listing: Listing) -> list[File]:
    """Rank 0's files under their names, and other ranks' files of the same names under `multigpu/rank-<n>/`."""
    own, of_others = merging.view(listing, 0, (0,), world=-1)
    return [*own, *of_others]


def copy(listing: Listing, directory: Path, on_progress: Callable[[int], object]) -> None:
    """Goes on where an earlier call was cut short. Raises Unusable, Damaged, StoreError and OSError."""
    wanted = {file.path: file for file in files_of(listing)}
    for path, present in files.find(directory)[0].items():
        if path not in wanted or files.sha256_of(present) != wanted[path].sha256:
            raise Unusable(f"{directory} holds {path}, which is no file of this checkpoint. Name an empty directory")
    files.in_parallel(lambda file: files.fetch(file, directory, (), on_progress), wanted.values())
    files.make_folders(listing.folders, directory)

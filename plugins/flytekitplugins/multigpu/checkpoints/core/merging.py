"""Which files a checkpoint holds, given what each pod found, and which of them each rank gets back."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import PurePosixPath

from .format import File, Listing

OTHER_RANKS = "multigpu"


def union(parts: Sequence[Listing], resumed: Listing) -> Listing:
    """`resumed` is what the round began from. Times cannot tell a copy of its files from new work, but contents can."""
    world = parts[0].world
    largest = max(resumed.largest_world, *(part.largest_world for part in parts))
    before = _by_path((*resumed.files, *resumed.retired))
    current: list[File] = []
    old: list[File] = []
    for path, found in _by_path(file for part in parts for file in part.files).items():
        earlier = {file.sha256: file for file in before.get(path, ())}
        written = {file for file in found if _is_written(file, earlier)}
        own = {file for file in found if resumed.world == world and _is_own(file, earlier)}
        if written:
            current += _distinct(_once_per_source([file for file in found if file in written or file in own]))
        else:
            kept = [file for file in found if file.sha256 in earlier] if len(earlier) > 1 else _once_per_source(found)
            old += _distinct(_inherit(file, earlier, file in own) for file in kept or found)
    shards = _Shards(current, before, world, largest)
    retired = [file for file in old if shards.is_of_a_rank_that_has_gone(file, before.get(file.path, ()))]
    files = sorted({*current, *old} - {*retired}, key=lambda file: (file.path, file.ranks))
    return Listing(
        tuple(files),
        parts[0].name,
        lone_file=len(_by_path(files)) == 1 and all(part.lone_file for part in parts if part.files),
        has_resumed=all(part.has_resumed for part in parts),
        folders=tuple({folder.path: folder for part in parts for folder in part.folders}.values()),
        world=world,
        largest_world=largest,
        retired=tuple(_inherit(file, {each.sha256: each for each in before.get(file.path, ())}) for file in retired),
    )


def concatenation(parts: Sequence[Listing]) -> Listing:
    """For parts that have no path in common."""
    files = sorted((file for part in parts for file in part.files), key=lambda file: file.path)
    return Listing(tuple(files), parts[0].name, world=parts[0].world, largest_world=parts[0].largest_world)


def _by_path(files: Iterable[File]) -> dict[str, list[File]]:
    found = defaultdict(list)
    for file in files:
        found[file.path].append(file)
    return found


def _is_written(file: File, earlier: dict[str, File]) -> bool:
    return file.fresh and file.sha256 not in earlier


def _is_own(file: File, earlier: dict[str, File]) -> bool:
    """What the same ranks saved last time stays theirs, though another rank has changed its file of that name."""
    same = earlier.get(file.sha256)
    return same is not None and not {*same.ranks}.isdisjoint(file.ranks) and (len(earlier) > 1 or not file.copied)


def _inherit(file: File, earlier: dict[str, File], is_own: bool = False) -> File:
    """A copy does not make a file that of the rank that copied it."""
    same = earlier.get(file.sha256)
    return replace(file, ranks=same.ranks) if same and same.ranks and not is_own else file


def _once_per_source(files: list[File]) -> list[File]:
    """A directory is taken twice if a rank comes late. By then the first ranks may have rewritten their files."""
    by_source = defaultdict(list)
    for file in files:
        by_source[file.source].append(file)
    return [
        replace(next((file for file in same if file.finished), same[-1]), ranks=_ranks_of(same))
        for same in by_source.values()
    ]


def _distinct(files: Iterable[File]) -> list[File]:
    by_content = defaultdict(list)
    for file in files:
        by_content[file.sha256].append(file)
    return [replace(same[0], ranks=_ranks_of(same)) for same in by_content.values()]


def _ranks_of(files: Iterable[File]) -> tuple[int, ...]:
    return tuple(sorted({rank for file in files for rank in file.ranks}))


class _Shards:
    """Tells a shard from a file that is written once and kept: a shard is one of a kind that is still being written."""

    def __init__(self, written: Sequence[File], before: Collection[str], world: int, largest_world: int) -> None:
        self._paths = {file.path for file in written}
        self._rewritten = {_kind(path) for path in self._paths if path in before}
        self._kinds = {(PurePosixPath(path).parent, _kind(path)) for path in self._paths}
        self._world = world
        self._largest_world = largest_world

    def is_of_a_rank_that_has_gone(self, file: File, earlier: Sequence[File]) -> bool:
        owners = _ranks_of(earlier)
        if owners and owners[0] >= self._world and self._is_beside_rewritten(file.path):
            return True
        # On a volume that pods share, one pod saves every rank's file, and only the name tells whose it is.
        return any(
            self._world <= int(number[0]) < self._largest_world
            and any(_with(number, zero) in self._paths for zero in ("0", "0" * len(number[0])))
            for number in re.finditer(r"[0-9]+", file.path)
        ) or (self._world < self._largest_world and self._names_a_larger_world(file.path))

    def _names_a_larger_world(self, path: str) -> bool:
        """As in `shard-1-of-4`, beside a new `shard-1-of-2`."""
        size = re.search(r"of[-_]?([0-9]+)", path)
        is_replaced = (PurePosixPath(path).parent, _kind(path)) in self._kinds
        return size is not None and self._world < int(size[1]) <= self._largest_world and is_replaced

    def _is_beside_rewritten(self, path: str) -> bool:
        """An older set of shards that is kept under other names is whole as it is."""
        return _kind(path) in self._rewritten and (PurePosixPath(path).parent, _kind(path)) in self._kinds


def _with(match: re.Match[str], text: str) -> str:
    return match.string[: match.start()] + text + match.string[match.end() :]


def _kind(path: str) -> str:
    return re.sub(r"[0-9a-f]*[0-9][0-9a-f]*", "0", path)


def overlay(newest_first: Iterable[Listing]) -> tuple[File, ...]:
    """What a directory would hold had each save been copied over the one before, as Flyte's own API does."""
    return tuple(file for file, fits in _fitting(file for each in newest_first for file in each.files) if fits)


def view(listing: Listing, rank: int, ranks_of_pod: Collection[int], world: int) -> tuple[list[File], list[File]]:
    """The files that a rank gets. Where names clash it has its own, or else its pod's, or else the lowest rank's.

    In a world of another size, those that lost the clash may have no rank. They come second, under paths of their own.
    """
    pod = set(ranks_of_pod)
    ordered = sorted(listing.files, key=lambda file: (rank not in file.ranks, pod.isdisjoint(file.ranks), file.ranks))
    placed = list(_fitting(ordered))
    others = [file for file, fits in placed if not fits and listing.world != world]
    moved = [replace(file, path=f"{OTHER_RANKS}/rank-{file.ranks[0]}/{file.path}") for file in others]
    return sorted((file for file, fits in placed if fits), key=lambda file: file.path), moved


def _fitting(files: Iterable[File]) -> Iterator[tuple[File, bool]]:
    """Each file, and whether one directory can hold it beside those before it that fit."""
    paths: set[str] = set()
    folders: set[str] = set()
    for file in files:
        above = {str(parent) for parent in PurePosixPath(file.path).parents}
        fits = file.path not in paths and file.path not in folders and paths.isdisjoint(above)
        if fits:
            paths.add(file.path)
            folders |= above
        yield file, fits

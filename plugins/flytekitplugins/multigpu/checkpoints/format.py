"""What is stored about a checkpoint. docs/checkpoints.md describes it, and a change to it needs a new VERSION."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import NamedTuple

VERSION = 1
MAX_STEP = 10**15 - 1


class Damaged(Exception):
    """What is stored is not what was saved."""


def root_of(flyte_prefix: str) -> str:
    """Beside Flyte's prefix and not in it, because stock flytekit takes all that is in it for the checkpoint."""
    return f"{flyte_prefix.rstrip('/')}-multigpu-v{VERSION}"


class Name(NamedTuple):
    """Names sort in the order in which an attempt's checkpoints were saved."""

    round: int
    era: int
    step: int

    def __str__(self) -> str:
        return f"{self.round:04}-{self.era:04}-{self.step:09}"

    @classmethod
    def parse(cls, text: str) -> Name | None:
        match = re.fullmatch(r"(\d+)-(\d+)-(\d+)(\.json)?", text)
        return cls(int(match[1]), int(match[2]), int(match[3])) if match else None

    @classmethod
    def following(cls, last: Name | None, round: int, step: int) -> Name:
        """Pods agree on this without talking, and still do after one of them has missed a save."""
        return cls(round, 0 if last is None else last.era + (step <= last.step), step)


@dataclass(frozen=True)
class File:
    path: str
    uri: str
    size: int
    sha256: str
    fresh: bool = True
    """Written in the round that saved it, and so no leftover from when the pod had other ranks."""

    def __post_init__(self) -> None:
        if {"", ".", ".."} & set(self.path.split("/")):
            raise ValueError(f"{self.path!r} is not a path inside a checkpoint")


@dataclass(frozen=True)
class Listing:
    """One pod's part of a checkpoint, a whole checkpoint's manifest, or a round's pin."""

    files: tuple[File, ...] = ()
    name: str = ""
    lone_file: bool = False
    """Whether what was saved is one file, and not a directory."""
    has_resumed: bool = False
    """Whether the pods have their copy of the round's pin, which the store then need not keep."""
    manifests: tuple[str, ...] = ()
    """In a pin, where its files came from."""

    def encode(self) -> bytes:
        return json.dumps({"version": VERSION, **asdict(self)}, indent=1).encode()

    @classmethod
    def decode(cls, data: bytes) -> Listing:
        """Raises Damaged."""
        try:
            body = json.loads(data)
            files = tuple(File(f["path"], f["uri"], f["size"], f["sha256"], f["fresh"]) for f in body["files"])
            return cls(files, body["name"], body["lone_file"], body["has_resumed"], tuple(body["manifests"]))
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise Damaged(f"its listing cannot be read ({type(error).__name__}: {error})") from error


def union(parts: Sequence[Listing]) -> tuple[Listing, list[str]]:
    """The pods' parts as one, and the paths that they wrote with different contents. The first fresh file wins."""
    chosen: dict[str, File] = {}
    disputed = set()
    for file in sorted((file for part in parts for file in part.files), key=lambda file: not file.fresh):
        winner = chosen.setdefault(file.path, file)
        if winner.sha256 != file.sha256 and winner.fresh == file.fresh:
            disputed.add(file.path)
    lone_file = len(chosen) == 1 and all(part.lone_file for part in parts if part.files)
    has_resumed = all(part.has_resumed for part in parts)
    return Listing(tuple(chosen.values()), parts[0].name, lone_file, has_resumed), sorted(disputed)


def overlay(newest_first: Iterable[Listing]) -> tuple[File, ...]:
    """What a directory would hold had each save been copied over the one before, as Flyte's own API does."""
    chosen: dict[str, File] = {}
    for listing in newest_first:
        for file in listing.files:
            chosen.setdefault(file.path, file)
    return tuple(chosen.values())

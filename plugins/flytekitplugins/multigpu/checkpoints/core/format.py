"""What is stored about a checkpoint. docs/checkpoints.md describes it. A new field needs a default."""

from __future__ import annotations

import json
import re
from dataclasses import asdict, dataclass
from typing import NamedTuple

from ...protocol import wire

VERSION = 1
MAX_STEP = 10**15 - 1
# Of `checkpoints.save`, and of Flyte's own API.
FOLDERS = STEPS, FLYTE = "steps", "flyte"
# Of the trainings that we save: `trainings/<key>/plain`, and `own` for snapshots with the library's own files.
TRAININGS, PLAIN, OWN = "trainings", "plain", "own"
OWN_FILES = "own-files"


class Damaged(Exception):
    """What is stored is not what was saved."""


class Unusable(Exception):
    """Checkpoints were saved, and this pod cannot resume from any. The text is the cause and the remedy."""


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
        return cls(round, 0 if last is None else last.era + (step <= last.step), step)


def _check_path(path: str) -> None:
    if {"", ".", ".."} & set(path.split("/")) or "\0" in path:
        raise ValueError(f"{path!r} is not a path inside a checkpoint")


@dataclass(frozen=True)
class File:
    path: str
    uri: str
    size: int
    sha256: str
    fresh: bool = True
    """Put there in the round that saved it, and so no leftover from when the pod had other ranks."""
    mode: int | None = None
    ranks: tuple[int, ...] = ()
    """Those that saved it. Files of one path and different contents have different ranks."""
    copied: bool = False
    """Has the modification time of the file that `latest()` gave, and so was not written again."""
    source: str = ""
    """The same in two parts that were taken from one directory."""
    finished: bool = True
    """Written since the last save, by a rank that had called this one."""

    def __post_init__(self) -> None:
        _check_path(self.path)


@dataclass(frozen=True)
class Folder:
    """An empty one."""

    path: str
    mode: int

    def __post_init__(self) -> None:
        _check_path(self.path)


@dataclass(frozen=True)
class Listing:
    """One part of a checkpoint, a whole checkpoint's manifest, or a round's pin."""

    files: tuple[File, ...] = ()
    name: str = ""
    lone_file: bool = False
    """Whether what was saved is one file, and not a directory."""
    has_resumed: bool = False
    """Whether the pods have their copy of the round's pin, which the store then need not keep."""
    manifests: tuple[str, ...] = ()
    """In a pin, where its files came from."""
    folders: tuple[Folder, ...] = ()
    world: int = 0
    largest_world: int = 0
    """Of this round and those before it."""
    retired: tuple[File, ...] = ()
    """The shards of ranks that have gone. They are stored, and `latest()` leaves them out."""
    by_some_ranks: bool = False
    """Whether some ranks did not call `save`."""
    failure: str = ""
    """In a pin, why nothing that was saved can be used."""

    def encode(self) -> bytes:
        return json.dumps({"version": VERSION, **asdict(self)}).encode()

    @classmethod
    def decode(cls, data: bytes) -> Listing:
        """Raises Damaged."""
        try:
            body = json.loads(data)
            return wire.convert(cls, {**body, "files": body["files"]})  # Without them it is damaged, and not empty.
        except (ValueError, TypeError, KeyError) as error:
            raise Damaged(f"its listing cannot be read ({type(error).__name__}: {error})") from error

"""What the ranks of a training that we save ask of their pod's checkpoints."""

from __future__ import annotations

from dataclasses import dataclass, field

from ...protocol.wire import Message
from .messages import SaveId


@dataclass(frozen=True, kw_only=True)
class TrainingRequest(Message):
    """It is answered by a CheckpointAnswer."""

    key: str = ""
    id: int = 0


@dataclass(frozen=True, kw_only=True)
class FindTraining(TrainingRequest):
    """Puts the library's own checkpoint files back, and answers with StoredTraining. Without a key, all trainings'."""

    places: dict[str, str]
    """The folders under which those files lie, by the names that the store has for them."""
    notes: str
    """The folder of the notes that `note_unsettled` has written."""


@dataclass(frozen=True)
class StoredTraining(Message):
    own: SaveId | None = None
    """The newest snapshot that was stored with the library's own checkpoint files. An `era` is a snapshot's serial."""
    plain: SaveId | None = None
    put_back: tuple[str, ...] = ()
    inherits_others: bool = False
    """Whether the execution that this one goes on from has trainings, and none is this one."""


@dataclass(frozen=True, kw_only=True)
class FetchSnapshot(TrainingRequest):
    has_own_files: bool
    directory: str
    paths: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class StoreSnapshot(TrainingRequest):
    """Every pod sends its part, or one pod the whole. The files are never written again, so they need no copy."""

    save: SaveId
    files: dict[str, str]
    """The local path, by the path in the checkpoint."""
    own_files: dict[str, str] = field(default_factory=dict)
    has_own_files: bool = False
    """Whether any pod has."""
    is_whole: bool = False


@dataclass(frozen=True)
class SnapshotKept(Message):
    """It stays in the pod, unless it is the newest when the attempt ends."""

    request: StoreSnapshot


@dataclass(frozen=True, kw_only=True)
class CountUploads(TrainingRequest):
    """Answers with the number of the training's snapshots that are on their way to the store."""

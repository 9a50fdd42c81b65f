"""What ranks, agents and warm servers tell each other."""

from __future__ import annotations

from dataclasses import dataclass, field

from ...protocol.wire import Message
from ...system.fork_server import Preloaded

RECORD_VARIABLE = "_FLYTE_MULTIGPU_RECORD_IMPORTS"
# In a rank's directory. It has a line for each `Imported`, and ends with a space while an import goes on.
RECORD_FILE = "imports"

# In place of a digest.
USERS_OWN = "own"
FAILED = "failed"
DIFFERS_BY_RANK = "differs"
# By another pod, whose digests this one could not match: the order of a set differs between interpreters.
COMPARED = "compared"


@dataclass(frozen=True)
class Imported(Message):
    """One import in a rank, with all that it loaded."""

    digests: dict[str, str]
    """By module, in the order in which they began."""
    changed: tuple[str, ...] = ()
    """The variables and streams that were not as in the pod before it. Never their values."""
    set_by_imports: tuple[str, ...] = ()
    """The variables that libraries had set by its end."""


@dataclass(frozen=True)
class Plan(Message):
    """All that is known of a job's imports. Pods share it through the blob store."""

    imports: tuple[Imported, ...] = ()
    rank_variables: tuple[str, ...] = ()
    left_out: dict[str, str] = field(default_factory=dict)
    """With the reason, which is empty for a module that only imports another of these."""


@dataclass(frozen=True)
class Warm(Message):
    plan: Plan
    expected: tuple[str, ...]
    """torch's own, which need no rank to vouch for them."""
    task_package: str
    directory: str
    """For the two files below."""
    is_urgent: bool


# The server waits while this exists.
PAUSE_FILE = "warming-paused"
# It names here the module that it is importing, in case that ends it.
PROGRESS_FILE = "warming-at"


@dataclass(frozen=True)
class Warmed(Preloaded):
    """A server that has met an obstacle ends, since it has imported what a rank must not find."""

    left_out: dict[str, str] = field(default_factory=dict)
    modules: tuple[str, ...] = ()
    """Those that it holds beyond the fork server's."""


@dataclass(frozen=True)
class StaleImport(Message):
    """The rank has set a variable that a loaded library has read already. It waits to be stopped."""

    module: str
    variable: str

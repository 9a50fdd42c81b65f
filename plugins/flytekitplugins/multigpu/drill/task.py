"""A task as a drill needs it, whichever SDK declared it."""

from __future__ import annotations

import abc
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from ..settings.job import JobRequest

if TYPE_CHECKING:
    from ..tasks.local_job import LocalAgents


class DrillError(Exception):
    """The drill could not be carried out. The message gives the cause and the remedy."""


class DrilledTask(abc.ABC):
    """Made from the task and its inputs as they were typed, which raises DrillError."""

    job: JobRequest
    environment: Mapping[str, str]
    retries: int
    deck_name: str
    retries_in_attempt: bool
    """Whether a system retry starts new pods on the same prefix."""

    @abc.abstractmethod
    def agents(
        self, job: JobRequest, directory: Path, prefix: Path, previous: Path | None, log: IO[str]
    ) -> LocalAgents:
        """Of one attempt. `previous` is the output prefix of the one that it retries."""


def input_values(
    pairs: Sequence[str], names: Collection[str], optional: Collection[str], convert: Callable[[str, str], Any]
) -> dict[str, Any]:
    """`convert` gets an input's name and its text. Raises DrillError."""
    values = {}
    for pair in pairs:
        name, equals, text = pair.partition("=")
        if not equals or name not in names:
            raise DrillError(f"--input {pair!r} is not NAME=VALUE for one of the inputs: {', '.join(names) or 'none'}.")
        try:
            values[name] = convert(name, text)
        except Exception as error:
            raise DrillError(f"--input {name}: {error}") from error
    if missing := [name for name in names if name not in values and name not in optional]:
        raise DrillError(f"The task needs {' '.join(f'--input {name}=VALUE' for name in missing)}.")
    return values

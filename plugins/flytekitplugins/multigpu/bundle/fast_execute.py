"""The `pyflyte-fast-execute` prefix of a container's command, and what it does to the rest."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from .installer import Installed

_PROGRAM = "pyflyte-fast-execute"
_URI_FLAG = "--additional-distribution"
_DEST_FLAG = "--dest-dir"


@dataclass(frozen=True)
class FastExecute:
    uri: str
    dest_dir: str | None

    @classmethod
    def split(cls, argv: Sequence[str]) -> tuple[FastExecute | None, list[str]]:
        """Takes the prefix off `argv`. A prefix without a bundle, or with unknown flags, stays for flytekit to run."""
        if not argv or os.path.basename(argv[0]) != _PROGRAM:
            return None, list(argv)
        values: dict[str, str] = {}
        rest = list(argv[1:])
        while rest and rest[0].startswith("-") and (argument := rest.pop(0)) != "--":
            flag, has_value, value = argument.partition("=")
            if flag not in (_URI_FLAG, _DEST_FLAG) or not (has_value or rest):
                return None, list(argv)
            values[flag] = value if has_value else rest.pop(0)
        if _URI_FLAG not in values:
            return None, list(argv)
        return cls(values[_URI_FLAG], values.get(_DEST_FLAG)), rest

    def command(self, argv: Sequence[str]) -> list[str]:
        """Tells `pyflyte-execute` where the bundle came from, so that a dynamic task's children fetch it too."""
        command = []
        for argument in argv:
            if argument == "--resolver":
                command += ["--dynamic-addl-distro", self.uri, "--dynamic-dest-dir", self.dest_dir or os.getcwd()]
            command.append(argument)
        return command

    def environment(self, installed: Installed, environ: Mapping[str, str]) -> dict[str, str]:
        """The variables to set on top of `environ`."""
        return import_path_with(installed.destination, environ)


def import_path_with(directory: str, environ: Mapping[str, str]) -> dict[str, str]:
    """Puts `directory` first, where flytekit puts it last: the bundle must win over older copies."""
    others = environ["PYTHONPATH"].split(os.pathsep) if environ.get("PYTHONPATH") else []
    return {"PYTHONPATH": os.pathsep.join([directory, *(path for path in others if path != directory)])}

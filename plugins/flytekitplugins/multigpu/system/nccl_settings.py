"""NCCL's settings as NCCL will find them: in the environment, and then in its configuration files."""

from __future__ import annotations

import contextlib
import os
import pwd
from collections.abc import Mapping
from pathlib import Path

SYSTEM_FILE = Path("/etc/nccl.conf")


def read(environ: Mapping[str, str]) -> dict[str, str]:
    """The first value of a name stands. NCCL trims nothing, so a line with a space before its name sets nothing."""
    settings = dict(environ)
    for file in (*_user_files(environ), SYSTEM_FILE):
        with contextlib.suppress(OSError):
            for line in file.read_text(errors="replace").splitlines():
                name, equals, value = line.partition("=")
                if equals and name.startswith("NCCL_"):
                    settings.setdefault(name, value)
    return settings


def is_on(settings: Mapping[str, str], name: str) -> bool:
    try:
        return int(settings.get(name, "0")) != 0
    except ValueError:
        return False


def _user_files(environ: Mapping[str, str]) -> list[Path]:
    if chosen := environ.get("NCCL_CONF_FILE"):
        return [Path(chosen)]
    homes = [environ.get("HOME")]
    with contextlib.suppress(KeyError):  # Before 2.30, NCCL asks the user database instead.
        homes.append(pwd.getpwuid(os.getuid()).pw_dir)
    return [Path(home, ".nccl.conf") for home in homes if home]

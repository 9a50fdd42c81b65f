"""System V's shared-memory segments and semaphore sets. They have no files, and outlive their processes."""

from __future__ import annotations

import ctypes
from typing import Literal, NamedTuple

Table = Literal["shm", "sem"]
TABLES: tuple[Table, ...] = ("shm", "sem")
IPC_CREAT = 0o1000
_IPC_RMID, _GETPID = 0, 11
_MOST_SEMAPHORES_ASKED = 16

_libc = ctypes.CDLL(None)
_semctl, _shmctl = _libc.semctl, _libc.shmctl


class Entry(NamedTuple):
    key: str
    creator: int
    """Of a segment. 0 if that process is in another container."""


def read(table: Table) -> dict[int, Entry]:
    """By id. The kernel gives an id out again only after tens of thousands of others."""
    try:
        with open(f"/proc/sysvipc/{table}", "rb", buffering=0) as file:
            heading, *rows = map(str.split, file.read().decode().splitlines())
    except (OSError, ValueError):
        return {}
    named = (dict(zip(heading, row, strict=False)) for row in rows)
    return {int(row[f"{table}id"]): Entry(row["key"], int(row.get("cpid", 0))) for row in named}


def last_user(semaphores: int) -> int:
    """The process that last set or changed one of them, or 0. The kernel does not record who made them."""
    users = (int(_semctl(semaphores, number, _GETPID)) for number in range(_MOST_SEMAPHORES_ASKED))
    return next((pid for pid in users if pid > 0), 0)


def remove(table: Table, id: int) -> bool:
    return bool((_shmctl(id, _IPC_RMID, None) if table == "shm" else _semctl(id, 0, _IPC_RMID)) == 0)

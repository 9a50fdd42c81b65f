"""Credentials that a task puts in its own environment, as `load_dotenv` does. The agent cannot see those."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from typing import Any

from ..protocol import wire
from ..protocol.rank_messages import CredentialsSet
from ..redaction import sources


def report_credentials(send: Callable[[wire.Message], None]) -> None:
    """Sends each as it is set, which is before the rank can print it and crash."""
    putenv = os.putenv

    def put_and_report(name: Any, value: Any, /) -> None:
        putenv(name, value)
        if values := sources.credentials_in(os.fsdecode(name), os.fsdecode(value)):
            with contextlib.suppress(OSError, wire.BadMessage):
                send(CredentialsSet(tuple(values)))

    os.putenv = put_and_report

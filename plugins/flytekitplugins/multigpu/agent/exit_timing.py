"""The moments that bear on a pod's exit, on the clock of `time.monotonic`."""

from __future__ import annotations

import asyncio
import math
from dataclasses import dataclass

from ..settings.job import VERDICT_TIME
from ..settings.platform import Settings


@dataclass
class ExitTiming:
    sigterm_at: float | None = None
    verdict_at: float | None = None
    waiting: asyncio.Task[None] | None = None

    def last_moment(self, settings: Settings) -> float:
        """Just inside the grace period."""
        return (
            math.inf if self.sigterm_at is None else self.sigterm_at + settings.timeouts.shutdown + VERDICT_TIME - 1.5
        )

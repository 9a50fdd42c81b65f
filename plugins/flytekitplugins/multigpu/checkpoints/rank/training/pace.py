"""When to take a snapshot, when to upload one, and how often the ranks need to agree on that. No I/O."""

from __future__ import annotations

import math
from dataclasses import dataclass

# The rest of 1% is for the agreements, and for keeping the place in the data.
SAVING_SHARE = 0.006
UPLOAD_INTERVAL = 120.0
AGREEMENT_INTERVAL = 2.0
# Steps can become slower, and SIGTERM waits for the next agreement.
_MOST_STEPS_BETWEEN_AGREEMENTS = 32


@dataclass
class Times:
    """In seconds. They go on from round to round."""

    cost: float = 0.0
    """Of the last snapshot. The first is taken at once, which also shows whether the state can be saved at all."""
    trained: float = 0.0
    uploaded_at: float | None = None

    @property
    def interval(self) -> float:
        return self.cost / SAVING_SHARE

    def is_upload_due(self, trained: float) -> bool:
        """Sooner in a young training, so that it never has more than half of its work in the pods alone."""
        return self.uploaded_at is None or trained - self.uploaded_at >= min(UPLOAD_INTERVAL, trained / 2)


class Agreements:
    """Every rank must come to the same step, so this takes only values that they have agreed on."""

    def __init__(self) -> None:
        self._steps, self._steps_wanted, self._steps_in_all = 0, 1, 0

    def count_step(self) -> bool:
        """Whether the ranks agree after it."""
        self._steps += 1
        return self._steps >= self._steps_wanted

    def plan(self, took: float, until_snapshot: float) -> None:
        """After an agreement. The steps since the last one `took` so many seconds."""
        self._steps_in_all += self._steps
        fitting = math.ceil(self._steps * min(AGREEMENT_INTERVAL, until_snapshot) / max(took, 1e-6))
        self._steps_wanted = min(fitting, 2 * self._steps_in_all, _MOST_STEPS_BETWEEN_AGREEMENTS)
        self._steps = 0

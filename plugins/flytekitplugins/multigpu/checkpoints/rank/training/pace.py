"""When to take a snapshot, when to upload one, and how often the ranks need to agree on that. No I/O."""

from __future__ import annotations

from dataclasses import dataclass

# A little under 1%, which leaves room for the agreements and the uploads.
SAVING_SHARE = 0.007
UPLOAD_INTERVAL = 120.0
_AGREEMENT_INTERVAL = 0.5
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


def steps_to_next_agreement(steps: int, seconds: float) -> int:
    """`steps` have taken `seconds` since the last one."""
    fitting = int(steps * _AGREEMENT_INTERVAL / max(seconds, 1e-6))
    return max(1, min(fitting, 2 * steps, _MOST_STEPS_BETWEEN_AGREEMENTS))

"""Trainings that `auto_resume` cannot save. They run as they would without it."""

from __future__ import annotations

from .. import session
from .peers import world_size_of_job


def applies(library: str, world: int, unsupported: object = None) -> bool:
    """Says why, if so. `world` is the number of ranks that train together."""
    reason = f"it does not know {unsupported}" if unsupported else None
    if world != world_size_of_job():
        reason = f"it trains on {world} of the job's {world_size_of_job()} ranks"
    if reason:
        text = f"auto_resume does not save this {library}, because {reason}. A restart trains it again."
        session.current().say(text, warning=True)
    return reason is not None

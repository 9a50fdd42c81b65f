"""A fault in reporting costs the report, never the job."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import ParamSpec

from ...system.logs import log

P = ParamSpec("P")


def harmless(hook: Callable[P, None]) -> Callable[P, None]:
    """Logs the hook's first exception, and swallows them all."""
    has_complained = False

    @functools.wraps(hook)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> None:
        nonlocal has_complained
        try:
            hook(*args, **kwargs)
        except Exception as error:
            if not has_complained:
                has_complained = True
                log.warning(f"The report may have gaps, and the job goes on: {hook.__name__} raised {error!r}")

    return guarded

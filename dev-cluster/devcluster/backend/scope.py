"""Aborts and deadlines that reach everything started beneath them."""

import time

from devcluster.errors import ABORTED, Failure


class Scope:
    def __init__(self, parent: "Scope | None" = None, timeout: float | None = None) -> None:
        self._parent, self._timeout, self._started = parent, timeout, time.monotonic()
        self._cause: str | None = None

    def abort(self, cause: str) -> None:
        self._cause = cause

    @property
    def expired(self) -> bool:
        return bool(self._timeout and time.monotonic() - self._started > self._timeout)

    def check(self) -> None:
        """Raise if the work must stop. Whoever set a deadline turns the abort into its own error."""
        if self._parent:
            self._parent.check()
        if self._cause is not None or self.expired:
            raise Failure(ABORTED, self._cause or "The node timed out.")

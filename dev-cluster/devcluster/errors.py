"""How things fail."""

from typing import Literal


class Refused(Exception):
    """The request needs something that the dev-cluster does not do."""


class Failure(Exception):
    """An error of an attempt or a node, as Flyte classifies it."""

    def __init__(
        self,
        code: str,
        message: str,
        *,
        recoverable: bool = False,
        origin: Literal["user", "system"] = "user",
        worker: str = "",
    ) -> None:
        super().__init__(f"{code}: {message}")
        self.code = code
        self.message = message
        self.recoverable = recoverable
        self.origin = origin
        self.worker = worker
        self.retries_exhausted = False


ABORTED = "Aborted"

"""How a bundle fails."""

from __future__ import annotations

import errno


class BundleError(Exception):
    """The code cannot be fetched, verified or unpacked. The message gives the cause and the remedy."""

    def __init__(self, message: str, recoverable: bool = True, outage: bool = False) -> None:
        super().__init__(message)
        self.recoverable = recoverable
        self.outage = outage
        """The store was unavailable, and no limit was set on the attempts: the install may be repeated."""


class BadArchive(Exception):
    """Raised where the bundle's address is not known; the installer turns it into a `BundleError`."""

    def __init__(self, cause: str, remedy: str = "Register the task again.") -> None:
        super().__init__(f"{cause}. {remedy}")


def is_disk_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)

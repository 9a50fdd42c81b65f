"""How a request to the blob store fails, whichever library made it."""

from __future__ import annotations


class StoreError(Exception):
    """Never an OSError: that stands for a fault of the pod's own disk."""


class Missing(StoreError):
    """There is no such object."""


class Changed(StoreError):
    """A conditional write found another version of the object."""


class Unsupported(StoreError):
    """This store has no such conditional write."""


class Refused(StoreError):
    """The store answered, and would answer the same again."""


class Unavailable(StoreError):
    """The store did not answer, or asked for another try."""


def classify(error: BaseException) -> StoreError:
    """For an exception that a store's library raised. The result's text holds no secret."""
    if isinstance(error, StoreError):
        return error
    text = f"{type(error).__name__}: {error}"
    if isinstance(error, FileNotFoundError):
        return Missing(text)
    return Refused(text) if isinstance(error, PermissionError) else Unavailable(text)


def outage_behind(error: BaseException) -> Unavailable | None:
    """For any exception, flytekit's or the user's: the outage that caused it, if a remote store's library met one."""
    import traceback

    link: BaseException | None = error
    while link:
        modules = {frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(link.__traceback__)}
        if any(name.startswith(("s3fs", "gcsfs", "adlfs")) for name in modules):
            found = classify(link)
            return found if isinstance(found, Unavailable) else None
        link = link.__cause__ or link.__context__
    return None

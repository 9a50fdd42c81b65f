"""How a request to the blob store fails, whichever library made it.

The libraries' classes are matched by name, so that the agent need not import them.
"""

from __future__ import annotations

import errno
import re
import traceback
from collections.abc import Iterator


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


_STORE_LIBRARIES = {"s3fs", "gcsfs", "adlfs"}
_BY_STATUS: dict[int, type[StoreError]] = {
    **dict.fromkeys([404, 410], Missing),
    **dict.fromkeys([408, 429, 499], Unavailable),
    412: Changed,
    501: Unsupported,
    507: Refused,
}
# S3's and Azure's error codes, where the status alone would mislead.
_BY_CODE: dict[str, type[StoreError]] = {
    **dict.fromkeys(["NoSuchBucket", "ContainerNotFound"], Refused),
    **dict.fromkeys(["ConditionalRequestConflict", "OperationAborted", "RequestTimeout", "SlowDown"], Unavailable),
    **dict.fromkeys(["InternalError", "IncompleteBody", "BadDigest", "XAmzContentSHA256Mismatch"], Unavailable),
    **dict.fromkeys(["NoSuchUpload", "InvalidBlockList", "Throttling"], Unavailable),
    "BlobAlreadyExists": Changed,
    "NotImplemented": Unsupported,
}
_BAD_CERTIFICATE = {"ssl.SSLCertVerificationError"}
_NO_ANSWER = {
    *("builtins.ConnectionError", "builtins.TimeoutError", "asyncio.TimeoutError", "socket.gaierror"),
    *("aiohttp.ClientConnectionError", "aiohttp.ClientPayloadError", "aiohttp.HttpProcessingError"),
    *("botocore.ConnectionError", "botocore.HTTPClientError", "botocore.IncompleteReadError"),
    *("botocore.ResponseParserError", "botocore.FlexibleChecksumError", "botocore.CredentialRetrievalError"),
    *("azure.ServiceRequestError", "azure.ServiceResponseError", "azure.IncompleteReadError"),
    *("requests.ConnectionError", "requests.Timeout", "google.TransportError", "gcsfs.ChecksumError"),
}
_BAD_SETTINGS = {
    *("botocore.BotoCoreError", "google.GoogleAuthError", "gcsfs.NonRetryableError", "azure.ClientAuthenticationError"),
    *("builtins.ImportError", "builtins.ValueError", "builtins.TypeError", "builtins.NotImplementedError"),
    *("builtins.PermissionError", "builtins.FileExistsError", "builtins.NotADirectoryError"),
    "builtins.IsADirectoryError",
}
_LASTING_ERRNOS = {errno.EROFS, errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.ENAMETOOLONG, errno.ELOOP, errno.EINVAL}
# The @ in an Azure address parts container from account, so only a user with a password is a secret.
_URL_PASSWORD = re.compile(r"(?<=://)[^/\s:]*:[^/\s]*@")
_URL_QUERY = re.compile(r"\?[^\s'\"]+")


def redact(text: str) -> str:
    """Drops passwords and signatures from the URLs in `text`."""
    return _URL_QUERY.sub("", _URL_PASSWORD.sub("", text))


def for_status(status: int) -> type[StoreError]:
    return _BY_STATUS.get(status, Unavailable if status >= 500 else Refused)


def classify(error: BaseException) -> StoreError:
    """For an exception that a store's library raised. The result's text holds no secret."""
    if isinstance(error, StoreError):
        return error
    if found := _from_the_network(error):
        return found
    if isinstance(error, FileNotFoundError):
        return Missing(_describe(error))
    # gcsfs has no class for a 403, only this text.
    is_lasting = isinstance(error, OSError) and (error.errno in _LASTING_ERRNOS or str(error).startswith("Forbidden"))
    return (Refused if is_lasting or _is_one_of(error, _BAD_SETTINGS) else Unavailable)(_describe(error))


def outage_behind(error: BaseException) -> Unavailable | None:
    """For any exception, the SDK's or the user's: the outage that caused it, if a remote store's library met one.

    It looks past a refusal or a missing object, since flytekit answers a failed read with an anonymous one.
    """
    for link in _everything_behind(error):
        if isinstance(link, Unavailable):
            return link
        modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(link.__traceback__))
        is_from_a_store = any(name.partition(".")[0] in _STORE_LIBRARIES for name in modules)
        if is_from_a_store and isinstance(found := _from_the_network(link), Unavailable):
            return found
        if _is_one_of(link, {"obstore.GenericError"}) and _is_obstores_outage(str(link)):
            return Unavailable(_describe(link))
    return None


def _is_obstores_outage(text: str) -> bool:
    """Flyte 2's transfers go through obstore, which has one class for these and gives the status only as text."""
    status = re.search(r"status code: (\d{3})", text)
    return for_status(int(status[1])) is Unavailable if status else "HTTP error" in text


def _from_the_network(error: BaseException) -> StoreError | None:
    """Goes by the store's answer or by its silence, which the libraries wrap in errors that say less."""
    causes = [error]
    while (cause := causes[-1].__cause__) and cause not in causes:
        causes.append(cause)
    if any(_is_one_of(link, _BAD_CERTIFICATE) for link in _everything_behind(error)):
        return Refused(_describe(error))
    for link in causes:
        if _is_one_of(link, _NO_ANSWER):
            return Unavailable(_describe(link))
    for link in causes:
        status, code = _answer_in(link)
        if code in _BY_CODE or status >= 300:
            shown = link if _is_one_of(link, {"aiohttp.ClientResponseError"}) else error
            return (_BY_CODE.get(code) or for_status(status))(f"{_describe(shown)} ({code or status})")
    return None


def _answer_in(error: BaseException) -> tuple[int, str]:
    """The HTTP status, or 0, and the store's own error code."""
    fields = vars(error)
    if _is_one_of(error, {"botocore.ClientError"}):
        response = fields["response"]
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0), response.get("Error", {}).get("Code", "")
    if _is_one_of(error, {"azure.HttpResponseError"}):
        code = fields.get("error_code") or ""
        return fields.get("status_code") or 0, getattr(code, "value", code)
    if _is_one_of(error, {"gcsfs.HttpError", "aiohttp.ClientResponseError"}):
        status = fields.get("status") or fields.get("code")
        return status if isinstance(status, int) else 0, ""
    return 0, ""


def _everything_behind(error: BaseException) -> Iterator[BaseException]:
    waiting: list[object] = [error]
    seen = set()
    while waiting:
        if isinstance(link := waiting.pop(0), BaseException) and id(link) not in seen:
            seen.add(id(link))
            yield link
            # flytekit's wrappers hold the original in a field, and a group holds several.
            members = getattr(link, "exceptions", ())
            waiting += [link.__cause__, link.__context__, *link.args, *vars(link).values()]
            waiting += members if isinstance(members, tuple) else ()


def _is_one_of(error: BaseException, names: set[str]) -> bool:
    return any(f"{kind.__module__.partition('.')[0]}.{kind.__name__}" in names for kind in type(error).__mro__)


def _describe(error: BaseException) -> str:
    """The first line only: Azure goes on to quote the request's signature."""
    return redact(f"{type(error).__name__}: {error}".splitlines()[0]).rstrip(": ")

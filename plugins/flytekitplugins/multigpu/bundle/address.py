"""What a bundle's address says about it."""

from __future__ import annotations

import base64
import re
from dataclasses import dataclass, field
from urllib.parse import unquote

from ..storage.errors import redact
from .errors import BundleError

PICKLE_NAME = "pkl.gz"

_BASE32_MD5 = re.compile(r"[A-Z2-7]{26}={6}")


@dataclass(frozen=True)
class Address:
    uri: str = field(repr=False)
    shown: str
    local_path: str | None
    is_pickle: bool
    md5: str | None  # Flyte uploads to <project>/<domain>/<base32 MD5 of the archive>/<name>.

    @classmethod
    def parse(cls, uri: str) -> Address:
        """Raises `BundleError` unless the address names a kind of archive that Flyte makes."""
        is_local = "://" not in uri or uri.startswith("file://")
        shown = uri if is_local else redact(uri.partition("?")[0])
        parent, name = ["", *shown.split("/")][-2:]
        is_pickle = name == PICKLE_NAME or name.endswith(f".{PICKLE_NAME}")
        if not name.endswith(".tar.gz") and not is_pickle:
            raise BundleError(
                f"{shown!r} is not a code bundle: its name must end in .tar.gz or be {PICKLE_NAME}. "
                "Register the task again; a `pyflyte package --fast` archive needs `flytectl register files`.",
                recoverable=False,
            )
        parent = unquote(parent)
        return cls(
            uri=uri,
            shown=shown,
            local_path=uri.removeprefix("file://") if is_local else None,
            is_pickle=is_pickle,
            md5=base64.b32decode(parent).hex() if _BASE32_MD5.fullmatch(parent) else None,
        )

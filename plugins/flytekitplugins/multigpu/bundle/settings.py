"""The variables that tune the cache and bound a bundle."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass

from ..settings.values import variable
from .errors import BundleError

CACHE_DIR = "FLYTE_MULTIGPU_CACHE_DIR"
CACHE_MAX_SIZE = "FLYTE_MULTIGPU_CACHE_MAX_SIZE"
BUNDLE_MAX_SIZE = "FLYTE_MULTIGPU_BUNDLE_MAX_SIZE"
BUNDLE_MAX_ENTRIES = "FLYTE_MULTIGPU_BUNDLE_MAX_ENTRIES"
BUNDLE_ATTEMPTS = "FLYTE_MULTIGPU_BUNDLE_ATTEMPTS"
VARIABLES = (CACHE_DIR, CACHE_MAX_SIZE, BUNDLE_MAX_SIZE, BUNDLE_MAX_ENTRIES, BUNDLE_ATTEMPTS)

_SIZE = re.compile(r"(\d{1,20}(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", re.IGNORECASE | re.ASCII)


@dataclass(frozen=True)
class BundleSettings:
    cache_dir: str | None = None
    cache_max_size: int = 10 * 2**30
    max_size: int = 4 * 2**30
    max_entries: int = 200_000
    attempts: int | None = None
    """None unless the platform has set a limit."""

    @classmethod
    def from_environ(cls, environ: Mapping[str, str]) -> BundleSettings:
        """Raises `BundleError` for a malformed value."""
        return cls(
            cache_dir=variable(environ, CACHE_DIR) or None,
            cache_max_size=_size(environ, CACHE_MAX_SIZE, cls.cache_max_size),
            max_size=_size(environ, BUNDLE_MAX_SIZE, cls.max_size),
            max_entries=_count(environ, BUNDLE_MAX_ENTRIES) or cls.max_entries,
            attempts=_count(environ, BUNDLE_ATTEMPTS),
        )


def parse_size(text: str) -> int:
    """Reads a size as Kubernetes writes it. Raises `ValueError`."""
    match = _SIZE.fullmatch(text.strip())
    if match is None:
        raise ValueError(f"{text!r} is not a size. Use bytes, or a value such as 500M or 2Gi.")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(float(number) * (1024 if binary else 1000) ** power)


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:.4g} TiB"


def _size(environ: Mapping[str, str], name: str, default: int) -> int:
    try:
        return parse_size(text) if (text := variable(environ, name)) else default
    except ValueError as error:
        raise BundleError(f"{name}: {error}") from None


def _count(environ: Mapping[str, str], name: str) -> int | None:
    text = variable(environ, name)
    if text and not re.fullmatch(r"[1-9][0-9]{0,11}", text):
        raise BundleError(f"{name}: {text!r} is not a count. Use a whole number of 1 or more.")
    return int(text) if text else None

"""All `FLYTE_MULTIGPU_*` variables together, so that a mistake in one is found before a pod meets it."""

from __future__ import annotations

from collections.abc import Mapping

from .settings import platform
from .settings.job import JobRequest

_BUNDLE_PREFIXES = (f"{platform.PREFIX}CACHE_", f"{platform.PREFIX}BUNDLE_")


def problems(environ: Mapping[str, str]) -> list[str]:
    """What a pod would refuse, and then what it would warn about."""
    refusals = []
    try:
        platform.resolve(JobRequest("torch"), environ)
    except platform.SettingError as error:
        refusals.append(str(error))
    try:
        from .bundle import errors, settings
    except ImportError:  # The cache needs fcntl. On Windows its variables are taken on trust.
        return refusals + platform.unknown_variables(environ, [n for n in environ if n.startswith(_BUNDLE_PREFIXES)])
    try:
        settings.BundleSettings.from_environ(environ)
    except errors.BundleError as error:
        refusals.append(str(error))
    return refusals + platform.unknown_variables(environ, settings.VARIABLES)

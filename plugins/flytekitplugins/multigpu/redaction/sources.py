"""Finds the secret values that this process can see, without importing flytekit."""

from __future__ import annotations

import configparser
import contextlib
import functools
import itertools
import os
import re
from collections.abc import Iterator, Mapping

# Lists the variables that hold a Flyte 2 task's secrets.
SECRET_NAMES_VARIABLE = "_FLYTE_MULTIGPU_HIDDEN"

_MOST_FILES = 256
_MAX_FILE_BYTES = 1024 * 1024  # Kubernetes' own limit for a secret.
_USUAL_DIRECTORIES = ("/etc/secrets", "/etc/flyte/secrets")
_CONFIG_VARIABLES = ("_FLYTECTL_CONFIG_PYFLYTE_OVERRIDE", "FLYTECTL_CONFIG")

_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_PASSWORD_NAME = re.compile(r"(PASSWORD|PASSWD|PASSPHRASE|\bPASS|.PWD)\b")
_CREDENTIAL_NAME = re.compile(
    r"(SECRET|TOKEN|CREDENTIALS?|\bPAT|\bAUTHORIZATION|CONNECTION STRING"
    r"|(API|ACCESS|ACCOUNT|PRIVATE|LICENSE|ENCRYPTION|SIGNING|MASTER) ?KEY)\b"
)
_DOUBTFUL_NAME = re.compile(r"\b(KEYS?|AUTH|SIG|SECRETS|TOKENS)\b")
# Such a name says something about a credential, or about a tokenizer's token.
_HARMLESS_NAME = re.compile(
    r"\b(URL|URI|ENDPOINT|HOST|NAME|TYPE|MODE|METHOD|PROVIDER|PREFIX|DIR|ARN|REGION|HEADER)$"
    r"|\b(PAD|EOS|BOS|UNK|SEP|CLS|MASK|STOP|IMAGE) TOKEN\b"
)
_URL_PASSWORD = re.compile(r"://([^\s/:@]*)(?::([^\s/]*))?@")
_NUMBER = re.compile(r"[\d.,_+-]+")


def secret_values(environ: Mapping[str, str]) -> set[str]:
    """Flyte's secrets, and what plainly is a credential."""
    settings = list(_flytekit_settings(environ))
    prefixes = ("_FSEC_", *(value for name, value in settings if name == "env_prefix"))
    directories = {*_USUAL_DIRECTORIES, *(value for name, value in settings if name == "default_dir")}
    values = {_read(path) for root in directories for path in itertools.islice(_files(root), _MOST_FILES)}
    named = environ.get(SECRET_NAMES_VARIABLE, "").split(",")
    for name, value in environ.items():
        values |= {value} if name.startswith(prefixes) or name in named else credentials_in(name, value)
    return {value.strip() for value in values} - {""}


def credentials_in(name: str, value: str) -> set[str]:
    """The variable's value or the file that it names, and the passwords of its URLs."""
    found = set(url_passwords(value))
    if is_credential(name, value):
        is_path = os.path.isfile(value) or (os.path.isabs(value) and os.path.exists(value))
        found.add((_read(value) if is_path or name.upper().endswith(("_FILE", "_PATH")) else value).strip())
    return found - {""}


def is_credential(name: str, value: str) -> bool:
    words = _words_of(name)
    if _HARMLESS_NAME.search(words) or len(value) < 6:
        return False
    if words.endswith(" ID") and len(value) < 16:
        return False  # A user's name, as MinIO has them.
    if _PASSWORD_NAME.search(words):
        return True
    if _CREDENTIAL_NAME.search(words):
        return len(value) > 12 or not _NUMBER.fullmatch(value)
    return bool(_DOUBTFUL_NAME.search(words)) and looks_random(value)


def looks_random(text: str) -> bool:
    """Words, paths and names seldom switch between digits, small letters and capitals this often."""
    return len(text) >= 16 and 6 * len(re.findall(r"[a-z][A-Z\d]|\d[a-zA-Z]|[A-Z]\d", text)) >= len(text)


def url_passwords(text: str) -> list[str]:
    """A token may stand in the user's place."""
    found = _URL_PASSWORD.findall(text) if "@" in text else []
    return [password or user for user, password in found if password or looks_random(user)]


@functools.lru_cache(maxsize=4096)
def _words_of(name: str) -> str:
    return " ".join(_WORDS.findall(name)).upper()


def _flytekit_settings(environ: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """From every place that flytekit may take them from."""
    parser = configparser.ConfigParser(interpolation=None)
    paths = ["flytekit.config", os.path.expanduser("~/.flyte/config"), *map(environ.get, _CONFIG_VARIABLES)]
    for name in ("env_prefix", "default_dir"):
        if value := environ.get(f"FLYTE_SECRETS_{name.upper()}", "").strip():
            yield name, value
    for path in filter(None, paths):
        with contextlib.suppress(configparser.Error):
            parser.read_string(_read(path))
            yield from ((name, value) for name, value in parser.items("secrets") if value)


def _files(directory: str, depth: int = 3) -> Iterator[str]:
    """As deep as group/version/key. Kubernetes keeps a second copy under `..data`."""
    with contextlib.suppress(OSError):
        for entry in list(os.scandir(directory)):
            if not entry.is_dir():
                yield entry.path
            elif depth > 1 and not entry.name.startswith(".."):
                yield from _files(entry.path, depth - 1)


def _read(path: str) -> str:
    if os.path.isfile(path):  # Opening a pipe would block.
        with contextlib.suppress(OSError), open(path, "rb") as file:
            return file.read(_MAX_FILE_BYTES).decode(errors="surrogateescape")
    return ""

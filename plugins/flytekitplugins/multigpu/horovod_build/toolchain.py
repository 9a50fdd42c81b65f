"""Names every missing build tool before the build starts."""

from __future__ import annotations

import re
import shlex
import shutil
import subprocess
import sysconfig
from collections.abc import Mapping
from pathlib import Path

from .errors import HorovodBuildError

_OLDEST_CMAKE = (3, 13)


def require_toolchain(cxx_standard: int, environ: Mapping[str, str]) -> None:
    """Raises one `HorovodBuildError` that lists all that is missing."""
    problems = [
        _cxx_problem(cxx_standard, environ),
        None if _find(environ.get("CC"), ("cc", "gcc", "clang"), environ) else "a C compiler (gcc, or set CC)",
        _cmake_problem(environ),
        None if _find(None, ("make", "gmake"), environ) else "make",
        None if Path(sysconfig.get_path("include"), "Python.h").is_file() else "Python's headers (python3-dev)",
    ]
    if missing := [f"  - {problem}" for problem in problems if problem]:
        remedy = "On Debian or Ubuntu: apt-get install build-essential cmake"
        raise HorovodBuildError("\n".join(["Horovod cannot be built without:", *missing, remedy]))


def _find(chosen: str | None, usual: tuple[str, ...], environ: Mapping[str, str]) -> list[str] | None:
    for program, *arguments in [shlex.split(chosen)] if chosen and chosen.strip() else [[name] for name in usual]:
        if path := shutil.which(program, path=environ.get("PATH")):
            return [path, *arguments]
    return None


def _cxx_problem(standard: int, environ: Mapping[str, str]) -> str | None:
    compiler = _find(environ.get("CXX"), ("c++", "g++", "clang++"), environ)
    if compiler is None:
        return "a C++ compiler (g++, or set CXX)"
    trial = [*compiler, f"-std=c++{standard}", "-fsyntax-only", "-x", "c++", "-"]
    if subprocess.run(trial, input=b"#include <cstdint>\n", capture_output=True, env=environ).returncode != 0:
        return f"a compiler for C++{standard}, which this torch needs ({compiler[0]} is not one; set CXX to another)"
    return None


def _cmake_problem(environ: Mapping[str, str]) -> str | None:
    wanted = "CMake {}.{} or later".format(*_OLDEST_CMAKE)
    cmake = _find(None, ("cmake",), environ)
    if cmake is None:
        return wanted
    banner = subprocess.run([*cmake, "--version"], capture_output=True, text=True, env=environ).stdout
    version = re.search(r"(\d+)\.(\d+)", banner)
    if version is None or tuple(map(int, version.groups())) < _OLDEST_CMAKE:
        return f"{wanted} ({cmake[0]} is {version[0] if version else 'broken'})"
    return None

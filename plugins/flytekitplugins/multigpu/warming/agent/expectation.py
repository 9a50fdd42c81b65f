"""Tells from the task's source which parts of torch it will make torch import, so that the first ranks have them."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

_MOST_FILES = 200
_COMMENT = re.compile(r"^\s*#.*", re.MULTILINE)
# A module or a script that the source may run.
_MENTION = re.compile(
    r"""(?:^\s*(?:import|from)\s+|run_module\(\s*["'])([\w.]+)|["']([\w./-]+\.py)["']""", re.MULTILINE
)
_FROM = re.compile(r"^\s*from\s+([\w.]+)\s+import\s+\(?([\w, ]+)", re.MULTILINE)
_SIGNS = {
    # The optimizers import it when the first one is made.
    "torch._dynamo": re.compile(
        r"\boptim\.[A-Z]\w+\(|\bfrom torch\.optim import [A-Z]|\btorch\.compile\b"
        r"|\bfrom transformers import .*(Trainer|Model)"
    ),
    "torch.distributed.checkpoint": re.compile(r"\btorch\.distributed\.checkpoint\b|\bcheckpoints\.steps\("),
}
# Code that may set what these imports read. Its first ranks import them for themselves, and show whether it does.
_DOUBT = re.compile(r"INDUCTOR_|TORCHDYNAMO_|TORCH_COMPILE|TORCH_LOGS|TRITON_|SYMPY_|\bTMPDIR\b|dotenv")


def expected_modules(task_module: str, roots: Sequence[Path]) -> tuple[str, ...]:
    source = "\n".join(_sources(task_module, roots))
    return () if _DOUBT.search(source) else tuple(name for name, sign in _SIGNS.items() if sign.search(source))


def _sources(task_module: str, roots: Sequence[Path]) -> Iterator[str]:
    waiting = list(_files(task_module, roots))
    seen: set[Path] = set()
    while waiting and len(seen) < _MOST_FILES:
        if (file := waiting.pop(0)) in seen:
            continue
        seen.add(file)
        try:
            source = _COMMENT.sub("", file.read_text(errors="replace"))
        except OSError:
            continue
        yield source
        folders = [file.parent, *roots]
        for module, script in _MENTION.findall(source):
            waiting += _files(module, folders) if module else _existing([script], folders)
        for package, names in _FROM.findall(source):
            waiting += (each for name in names.split(",") for each in _files(f"{package}.{name.strip()}", folders))


def _files(module: str, folders: Sequence[Path]) -> Iterator[Path]:
    stem = module.strip(".").replace(".", "/")
    return _existing([f"{stem}.py", f"{stem}/__init__.py", f"{stem}/__main__.py"] if stem else [], folders)


def _existing(paths: Sequence[str], folders: Sequence[Path]) -> Iterator[Path]:
    return (folder / path for folder in folders for path in paths if os.path.isfile(folder / path))

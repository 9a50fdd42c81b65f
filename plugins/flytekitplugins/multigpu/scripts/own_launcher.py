"""In a rank: warns when the task starts a launcher of its own, whose ranks the agent knows nothing of."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import subprocess
from collections.abc import Callable, Iterator
from typing import Any

import wrapt

from .. import supervisor
from ..hangs.core.rank_messages import WatchNotice
from ..leftovers.rank import libraries
from ..protocol.rank_messages import RankAssignment
from ..system.child import Channel

_PROGRAMS = ("torchrun", "deepspeed", "horovodrun", "accelerate-launch", "accelerate launch", "fabric run", "tune run")
_MODULES = (
    "torch.distributed.run",
    "torch.distributed.launch",
    "accelerate.commands.launch",
    "deepspeed.launcher.runner",
)
_RUN_THEIR_ARGUMENTS = re.compile(r"env|exec|nohup|nice|time|timeout|stdbuf|numactl|taskset|uvx?|poetry|pixi|conda|run")
_SHELLS = ("sh", "bash", "dash", "zsh")
_MOST_SCRIPT_BYTES = 65536


def install(assignment: RankAssignment, channel: Channel) -> None:
    if supervisor.is_guard():  # Its task was not written for this package.
        return

    def warn(launcher: str | None) -> None:
        if launcher:
            channel.send(WatchNotice(_warning(launcher, assignment), warning=True))

    def starts_process(args: Any = (), *_: Any, shell: bool = False, cwd: Any = None, **__: Any) -> None:
        words = [os.fsdecode(word) for word in (args if isinstance(args, list | tuple) else [args])]
        warn(launcher_in(["sh", "-c", *words] if shell else words, os.fsdecode(cwd or ".")))

    def hook_torch(api: Any) -> None:
        _observe(api, "launch_agent", lambda *_, **__: warn("torchrun"))

    _observe(subprocess.Popen, "__init__", starts_process)
    libraries.observe(os, "system", lambda command: starts_process(command, shell=True))
    wrapt.register_post_import_hook(hook_torch, "torch.distributed.launcher.api")


def _observe(owner: object, name: str, observer: Callable[..., None]) -> None:
    def call(original: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
        with contextlib.suppress(TypeError, ValueError, OSError):  # The call itself will complain, if there is cause.
            observer(*args, **kwargs)
        return original(*args, **kwargs)

    wrapt.wrap_function_wrapper(owner, name, call)


def _warning(launcher: str, assignment: RankAssignment) -> str:
    text = f"The task starts `{launcher}` itself, whose processes are not watched as ranks, or named in errors."
    if assignment.world_size > 1:
        text += f" Each of the {assignment.world_size} ranks that does so starts a whole job of its own."
    text += ' Replace the command with run_script("train.py", ...), or with run_module for `-m`'
    return text + (", and give the task ElasticTorch(nproc_per_node=...)." if assignment.world_size == 1 else ".")


def launcher_in(words: list[str], directory: str, *, depth: int = 0) -> str | None:
    """The launcher that a command starts: itself, through a shell, or in a shell script."""
    while words and (re.match(r"\w+=|[-\d]", words[0]) or _RUN_THEIR_ARGUMENTS.fullmatch(os.path.basename(words[0]))):
        words = words[1:]
    if not words or depth > 3:
        return None
    program, *arguments = os.path.basename(words[0]), *words[1:]
    if {"-h", "--help", "--version"}.intersection(arguments[:2]):
        return None
    for name in (program, " ".join([program, *arguments[:1]])):
        if name in _PROGRAMS:
            return name
    if program.startswith("python") and "-m" in arguments[:-1]:
        module = arguments[arguments.index("-m") + 1]
        return f"python -m {module}" if module in _MODULES else None
    operands = [word for word in arguments if not word.startswith("-")]
    if program in _SHELLS and any(re.fullmatch(r"-\w*c", word) for word in arguments):
        text = "".join(operands[:1])
    elif program in _SHELLS or program.endswith(".sh"):
        text = _read(os.path.join(directory, "".join(operands[:1]) if program in _SHELLS else words[0]))
    else:
        return None
    return next(filter(None, (launcher_in(each, directory, depth=depth + 1) for each in _commands(text))), None)


def _read(file: str) -> str:
    if not os.path.isfile(file):
        return ""
    with open(file, errors="replace") as stream:
        return stream.read(_MOST_SCRIPT_BYTES)


def _commands(text: str) -> Iterator[list[str]]:
    for line in text.replace("\\\n", " ").splitlines():
        lexer = shlex.shlex(line, posix=True, punctuation_chars=";&|()")
        lexer.whitespace_split = True
        command: list[str] = []
        with contextlib.suppress(ValueError):  # A quotation that goes on in the next line.
            for word in lexer:
                if word in ("then", "do", "else") or not word.strip(";&|()"):
                    yield command
                    command = []
                else:
                    command.append(word)
        yield command

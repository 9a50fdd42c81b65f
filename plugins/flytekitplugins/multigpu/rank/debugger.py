"""Makes pdb usable in the ranks of a local run."""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

import wrapt

from .. import supervisor
from ..sections import slow_section
from ..system.child import PROMPT_END


def install() -> None:
    wrapt.register_post_import_hook(_hook, "pdb")


def _hook(pdb: ModuleType) -> None:
    """`breakpoint()`, torch's and other debuggers built on pdb all read commands in `cmdloop`."""
    read_commands = pdb.Pdb.cmdloop

    @functools.wraps(read_commands)
    def read_without_timeout(debugger: Any, *args: Any, **kwargs: Any) -> Any:
        prompt = debugger.prompt
        if supervisor.runs_several_ranks():  # Only there is the output held back until a line ends.
            debugger.prompt += PROMPT_END
        try:
            with slow_section("the debugger"):
                return read_commands(debugger, *args, **kwargs)
        finally:
            debugger.prompt = prompt

    pdb.Pdb.cmdloop = read_without_timeout

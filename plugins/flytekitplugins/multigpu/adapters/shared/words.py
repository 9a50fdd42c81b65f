"""Reading a task's command line."""

from __future__ import annotations

from collections.abc import Sequence


def after(words: Sequence[str], name: str) -> str | None:
    return words[words.index(name) + 1] if name in words[:-1] else None


def option(task_command: Sequence[str], name: str) -> str | None:
    """None where Flyte left it empty or unrendered."""
    words = [part for word in task_command for part in (word.split("=", 1) if word[:2] == "--" else [word])]
    value = after(words, name) or ""
    return None if value in ("", '""') or value.startswith("{{") else value

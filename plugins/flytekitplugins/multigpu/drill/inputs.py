"""A task's inputs, from the command line."""

from __future__ import annotations

from collections.abc import Sequence

import click
from flytekit import FlyteContextManager
from flytekit.interaction.click_types import literal_type_to_click_type
from flytekit.models.literals import LiteralMap

from ..tasks import local
from ..tasks.supervised import SupervisedTask
from .plan import DrillError


def parse(task: SupervisedTask, pairs: Sequence[str]) -> LiteralMap:
    """Values are written as for `pyflyte run`. Raises DrillError."""
    types, values = task.python_interface.inputs, dict(task.python_interface.default_inputs_as_kwargs)
    for pair in pairs:
        name, equals, text = pair.partition("=")
        if not equals or name not in types:
            raise DrillError(f"--input {pair!r} is not NAME=VALUE for one of the inputs: {', '.join(types) or 'none'}.")
        try:
            kind = literal_type_to_click_type(task.interface.inputs[name].type, types[name])
            values[name] = kind.convert(text, None, click.Context(click.Command(task.name)))
        except Exception as error:
            raise DrillError(f"--input {name}: {error}") from error
    if missing := [name for name in types if name not in values]:
        raise DrillError(f"The task needs {' '.join(f'--input {name}=VALUE' for name in missing)}.")
    try:
        return local.to_literals(task, FlyteContextManager.current_context(), values)
    except Exception as error:
        raise DrillError(f"The inputs do not fit the task: {error}") from error

"""A flytekit task's inputs, from the command line."""

from __future__ import annotations

from collections.abc import Sequence

import click
from flytekit import FlyteContextManager
from flytekit.interaction.click_types import literal_type_to_click_type
from flytekit.models.literals import LiteralMap

from ..tasks import local
from ..tasks.supervised import SupervisedTask
from .task import DrillError, input_values


def parse(task: SupervisedTask, pairs: Sequence[str]) -> LiteralMap:
    """Values are written as for `pyflyte run`. Raises DrillError."""
    types, defaults = task.python_interface.inputs, task.python_interface.default_inputs_as_kwargs

    def convert(name: str, text: str) -> object:
        kind = literal_type_to_click_type(task.interface.inputs[name].type, types[name])
        return kind.convert(text, None, click.Context(click.Command(task.name)))

    values = {**defaults, **input_values(pairs, types, defaults, convert)}
    try:
        return local.to_literals(task, FlyteContextManager.current_context(), values)
    except Exception as error:
        raise DrillError(f"The inputs do not fit the task: {error}") from error

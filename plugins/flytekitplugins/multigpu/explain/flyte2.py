"""A Flyte 2 task, as `flyte run` would send it."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

from flyte.extras import serialize as to_task_spec
from flyte.models import CodeBundle, SerializationContext

from ..adapters.flyte2 import internals
from .serialized import Serialized


def serialize(task: Any) -> Serialized:
    module = sys.modules[task.func.__module__]
    root = (
        Path(module.__file__ or "")
        .resolve()
        .parents[len((module.__package__ or "").split(".")) if module.__package__ else 0]
    )
    bundle = CodeBundle(computed_version="version", tgz="<code bundle>")
    context = SerializationContext(version="version", root_dir=root, code_bundle=bundle)
    template = to_task_spec(task, context).task_template
    return Serialized(template, task.plugin_config, {task.image.uri: internals.image_variables(task.image)})

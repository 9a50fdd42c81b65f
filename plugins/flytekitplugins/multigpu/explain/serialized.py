"""What `explain` needs of a task, from either SDK."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple


class Serialized(NamedTuple):
    template: Any
    """A TaskTemplate. The fields that are read are the same in both Flytes' messages."""
    config: Any
    image_variables: Mapping[str, Mapping[str, str]]
    """Of each image that the SDK would build, by its name."""

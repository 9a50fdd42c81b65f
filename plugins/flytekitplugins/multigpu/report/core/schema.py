"""The report's JSON Schema, made from the classes that write it."""

from __future__ import annotations

import dataclasses
import types
import typing
from typing import Any

from .model import VERSION, Report

_SCALARS = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}


def schema() -> dict[str, Any]:
    definitions: dict[str, Any] = {}
    _describe(Report, definitions)
    root = definitions.pop(Report.__name__)
    root["properties"]["version"] = {"const": VERSION}
    title = f"flytekitplugins-multigpu report, version {VERSION}"
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": title, **root, "$defs": definitions}


def _describe(hint: Any, definitions: dict[str, Any]) -> dict[str, Any]:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is typing.Annotated:
        return {**_describe(arguments[0], definitions), "description": arguments[-1]}
    if origin in (typing.Union, types.UnionType):
        return {"anyOf": [_describe(argument, definitions) for argument in arguments]}
    if origin is typing.Literal:
        return {"enum": list(arguments)}
    if origin is tuple:
        return {"type": "array", "items": _describe(arguments[0], definitions)}
    if origin is dict:
        return {"type": "object", "additionalProperties": _describe(arguments[1], definitions)}
    if hint in _SCALARS:
        return {"type": _SCALARS[hint]}
    hints = typing.get_type_hints(hint, include_extras=True)
    properties = {field.name: _describe(hints[field.name], definitions) for field in dataclasses.fields(hint)}
    definitions[hint.__name__] = {
        "description": hint.__doc__,
        "type": "object",
        "properties": properties,
        # Reports of earlier releases lack the fields that were added since, all of which have defaults.
        "required": [f.name for f in dataclasses.fields(hint) if f.default is f.default_factory is dataclasses.MISSING],
    }
    return {"$ref": f"#/$defs/{hint.__name__}"}

"""Resolves a node's inputs from constants and from other nodes' outputs."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import msgpack
from flyteidl.core.literals_pb2 import Binding, BindingData, Literal, LiteralCollection, LiteralMap, Primitive, Scalar

from devcluster.errors import Failure, Refused
from devcluster.storage import BlobStore

START_NODE = "start-node"
PRIMITIVES = {bool: "boolean", int: "integer", float: "float_value", str: "string_value"}


def producers(data: BindingData) -> Iterator[str]:
    if data.HasField("promise"):
        yield data.promise.node_id or START_NODE
    for inner in (*data.collection.bindings, *data.map.bindings.values()):
        yield from producers(inner)


def resolve(bindings: Iterable[Binding], outputs: Mapping[str, LiteralMap], store: BlobStore) -> LiteralMap:
    def value(data: BindingData) -> Literal:
        kind = data.WhichOneof("value")
        if kind == "collection":
            return Literal(collection=LiteralCollection(literals=map(value, data.collection.bindings)))
        if kind == "map":
            return Literal(map=LiteralMap(literals={key: value(inner) for key, inner in data.map.bindings.items()}))
        if kind != "promise":
            return Literal(**{kind: getattr(data, kind)})
        node_id, name = data.promise.node_id or START_NODE, data.promise.var
        if name not in outputs[node_id].literals:
            raise Failure("BindingResolutionError", f"Node {node_id} has no output {name!r}.")
        literal = outputs[node_id].literals[name]
        for step in data.promise.attr_path:
            literal = _attribute(load_offloaded(literal, store), getattr(step, step.WhichOneof("value")))
        return literal

    return LiteralMap(literals={binding.var: value(binding.binding) for binding in bindings})


def load_offloaded(literal: Literal, store: BlobStore) -> Literal:
    if literal.HasField("offloaded_metadata"):
        return Literal.FromString(store.read(literal.offloaded_metadata.uri))
    return literal


def _attribute(literal: Literal, key: Any) -> Literal:
    try:
        if literal.HasField("collection"):
            return literal.collection.literals[key]
        if literal.HasField("map"):
            return dict(literal.map.literals)[key]
        if literal.scalar.binary.tag != "msgpack":
            raise Refused(f"Cannot take {key!r} from this value: only from lists, dicts and dataclasses.")
        value = msgpack.loads(literal.scalar.binary.value, strict_map_key=False)[key]
    except LookupError:
        raise Failure("PromiseAttributeResolveError", f"The output has no item {key!r}.") from None
    if type(value) in PRIMITIVES:
        return Literal(scalar=Scalar(primitive=Primitive(**{PRIMITIVES[type(value)]: value})))
    return Literal(scalar={"binary": {"value": msgpack.dumps(value), "tag": "msgpack"}})

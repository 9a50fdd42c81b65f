"""Array nodes, which `map_task` makes."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed

from flyteidl.core.literals_pb2 import Literal, LiteralCollection, LiteralMap
from flyteidl.core.tasks_pb2 import TaskTemplate
from flyteidl.core.workflow_pb2 import ArrayNode

from devcluster.backend.bindings import load_offloaded
from devcluster.backend.scope import Scope
from devcluster.errors import Failure
from devcluster.storage import BlobStore

DEFAULT_PARALLELISM = 8  # every element is a process on this machine


def index_variables(index: int) -> dict[str, str]:
    """Each element gets the whole inputs, and picks its own by these."""
    return {"BATCH_JOB_ARRAY_INDEX_VAR_NAME": "FLYTE_K8S_ARRAY_INDEX", "FLYTE_K8S_ARRAY_INDEX": str(index)}


def array_size(array: ArrayNode, inputs: LiteralMap, store: BlobStore) -> int:
    mapped = [load_offloaded(value, store) for name, value in inputs.literals.items() if name not in array.bound_inputs]
    sizes = {len(value.collection.literals) for value in mapped if value.HasField("collection")}
    if len(sizes) != 1:
        raise Failure("InvalidArrayLength", f"The mapped inputs must be lists of one length, not of {sorted(sizes)}.")
    return sizes.pop()


def run_array(
    array: ArrayNode, template: TaskTemplate, size: int, run_element: Callable[[int, Scope], LiteralMap], parent: Scope
) -> LiteralMap:
    criterion = array.WhichOneof("success_criteria")
    ratio = array.min_success_ratio if criterion == "min_success_ratio" else 1
    needed = array.min_successes if criterion == "min_successes" else math.ceil(ratio * size)
    scope, results, failures = Scope(parent), {}, 0
    with ThreadPoolExecutor(array.parallelism or DEFAULT_PARALLELISM) as pool:
        indexes = {pool.submit(run_element, index, scope): index for index in range(size)}
        try:
            for future in as_completed(indexes):
                try:
                    results[indexes[future]] = future.result().literals
                except Failure as failure:
                    parent.check()
                    failures += 1
                    if size - failures < needed:
                        raise Failure(failure.code, f"[{indexes[future]}]: {failure.message}") from None
        finally:
            scope.abort("Too many elements of the array have failed.")
    none = Literal(scalar={"none_type": {}})

    def gather(name: str) -> Literal:
        values = [results[index][name] if index in results else none for index in range(size)]
        return Literal(collection=LiteralCollection(literals=values))

    return LiteralMap(literals={name: gather(name) for name in template.interface.outputs.variables})

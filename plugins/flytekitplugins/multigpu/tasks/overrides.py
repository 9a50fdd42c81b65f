"""Makes `with_overrides` hold for this package's tasks, or say why it cannot.

flytekit puts a `task_config` on the task itself, where it changes every node, or none if the task is serialized first.
Here the node gets a task of its own.
"""

from __future__ import annotations

import functools
import inspect
from typing import TYPE_CHECKING, Any

from flytekit.core.node import Node

from .options import Supervision
from .replicas import has_resources

if TYPE_CHECKING:
    from .supervised import SupervisedTask

# A later call of `with_overrides` must not undo these. flytekit itself would forget the last two.
_KEPT = ("task_config", "pod_template", "accelerator", "shared_memory")
_READ_FROM_KEYWORDS = {"cache_serialize", "cache_version", "cache_ignore_input_vars"}


def install() -> None:
    plain = Node.with_overrides
    signature = inspect.signature(plain)

    @functools.wraps(plain)
    def with_overrides(node: Node, *args: Any, **kwargs: Any) -> Node:
        given = dict(signature.bind(node, *args, **kwargs).arguments)
        if isinstance(getattr(node.run_entity, "task_config", None), Supervision):
            del given["self"]
            return _override(node, given, plain)
        if isinstance(config := given.get("task_config"), Supervision):
            name = type(config).__name__
            raise ValueError(
                f"with_overrides(task_config={name}(...)) would have no effect on {node.run_entity.name}, which is "
                f"not declared here with such a config. Give it one, as in @task(task_config={name}())"
            )
        return plain(node, *args, **kwargs)

    Node.with_overrides = with_overrides


def _override(node: Any, given: dict[str, Any], plain: Any) -> Node:
    declared: SupervisedTask = vars(node).setdefault("_declared_task", node.run_entity)
    is_mapped = node.flyte_entity is not node.run_entity
    given.update(keywords := given.pop("kwargs", {}))
    if unknown := sorted(keywords.keys() - _READ_FROM_KEYWORDS):
        raise ValueError(
            f"with_overrides({unknown[0]}=...) on {declared.name} is no override that Flyte knows, and would have no "
            "effect. A field of the config goes inside task_config=..., and anything else in @task(...)"
        )
    kept = vars(node).setdefault("_kept_overrides", {})
    kept.update({name: given[name] for name in _KEPT if given.get(name) is not None})
    given.update(kept)
    config, template = given.pop("task_config", None), given.get("pod_template")
    if config is not None:
        _check_config(declared, config)
    task = declared.variant(declared.task_config if config is None else config, template)
    if task is not declared and is_mapped:
        what = "a pod_template that changes who mounts /dev/shm" if config is None else "a task_config"
        raise ValueError(
            f"with_overrides cannot give {what} to a map task, which has taken its pods from {declared.name} already. "
            "Declare a second task with it, and map that"
        )
    if not is_mapped:
        node._flyte_entity = task
    if template is not None:
        given["pod_template"] = task.fitted(template)
    plain(node, **given)
    if (replica := task.replica_of_ranks()) is not None:
        _check_replica(declared.name, node, replica)
    return node


def _check_replica(name: str, node: Any, replica: Any) -> None:
    clashes = {
        "resources": node._resources is not None and has_resources(replica),
        "container_image": node._container_image and replica.image,
    }
    for override in filter(clashes.get, clashes):
        raise ValueError(
            f"with_overrides({override}=...) would have no effect on {name}, because Flyte lets the Worker in its "
            "config win. Move that setting to @task(...), or change it with with_overrides(task_config=...)"
        )


def _check_config(declared: SupervisedTask, config: Any) -> None:
    kind = type(declared.task_config)
    if type(config) is not kind:
        raise ValueError(
            f"with_overrides(task_config=...) on {declared.name} takes this package's {kind.__name__}, as the task "
            f"was declared with, and not {type(config).__module__}.{type(config).__name__}. Or declare a second task"
        )
    own = dict(zip(declared.job.user_checks, declared.task_config.health_checks, strict=True))
    for name, check in zip(config.request().user_checks, config.health_checks, strict=True):
        if own.get(name) != check:
            raise ValueError(
                f"with_overrides(task_config=...) cannot add the health check {name} to {declared.name}, because a "
                "pod loads checks from the task as it was declared. Add it there: an override may leave checks out"
            )

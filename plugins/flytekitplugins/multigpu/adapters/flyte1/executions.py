"""From an execution's name to its attempts' output prefixes, through Flyte's admin service and the blob store."""

from __future__ import annotations

import re
from dataclasses import dataclass

from ...checkpoints.core.attempts import POINTER
from ...report.core.model import FILE_NAME, RUNNING_FILE_NAME
from ...storage import blobs
from .task_use import node_and_attempts

_MARK = re.compile(rf"{re.escape(FILE_NAME)}|{re.escape(RUNNING_FILE_NAME)}|{POINTER}(-item-.+)?")
_PAGE = 100


class NoExecution(Exception):
    """The message gives the cause and the remedy."""


@dataclass(frozen=True, order=True)
class AttemptFiles:
    node: str
    numbers: tuple[int, ...]
    """The attempt's own number comes last, after those of the nodes around it."""
    output_prefix: str
    name: str
    """Of a report, or of the object that holds the attempt's checkpoint prefix."""


def files_of(name: str, project: str, domain: str) -> list[AttemptFiles]:
    """By node, oldest first. Admin lists no map task's items, and the store has them all. Raises StoreError too."""
    folder = _folder(name, project, domain)
    found = []
    for path in blobs.sizes(folder) if folder else ():
        below, _, file = path.rpartition("/")
        if _MARK.fullmatch(file):
            found.append(AttemptFiles(*node_and_attempts(below), blobs.join(folder, below), file))
    return sorted(found)


def _folder(name: str, project: str, domain: str) -> str:
    """Empty if no node has started."""
    import grpc
    from flytekit.configuration import Config
    from flytekit.exceptions.user import FlyteEntityNotExistException
    from flytekit.remote import FlyteRemote

    remote = FlyteRemote(Config.auto(), project, domain)
    try:
        execution, token = remote.fetch_execution(name=name), None
        while token != "":
            nodes, token = remote.client.list_node_executions(execution.id, limit=_PAGE, token=token)
            for node in nodes:
                # Where Flyte sends inputs inline, `input_uri` is admin's own copy of them.
                for uri in (node.input_uri, node.closure.deck_uri, node.closure.output_uri):
                    folder, is_there, _ = (uri or "").partition(f"{name}/{node.id.node_id}/data/")
                    if is_there:
                        return f"{folder}{name}"
    except FlyteEntityNotExistException:
        raise NoExecution(
            f"There is no file {name}, and Flyte at {remote.config.platform.endpoint} has no execution of that name "
            f"in {project}/{domain}. Check --project and --domain"
        ) from None
    except Exception as error:
        cause = error.__cause__ or error
        reason = cause.details() if isinstance(cause, grpc.RpcError) else error
        raise NoExecution(
            f"There is no file {name}, and Flyte at {remote.config.platform.endpoint} cannot be asked for an execution "
            f"of that name: {reason}. Name its config file with --config or FLYTECTL_CONFIG"
        ) from error
    return ""

"""The cluster's settings and shared resources."""

import dataclasses
import itertools
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from flyteidl.core.literals_pb2 import LiteralMap

from devcluster.node.network import Network
from devcluster.node.pod import Pod
from devcluster.storage import BlobStore


@dataclasses.dataclass(repr=False)
class Platform:
    root: Path
    store: BlobStore
    network: Network | None
    env: Mapping[str, str]
    secrets: Mapping[tuple[str, str], str]
    plugins: Collection[str]
    error_aggregation: bool
    system_retries: int
    max_output_bytes: int
    cache: dict[str, LiteralMap] = dataclasses.field(default_factory=dict)
    pods: list[Pod] = dataclasses.field(default_factory=list)
    pod_numbers: Iterator[int] = dataclasses.field(default_factory=itertools.count)

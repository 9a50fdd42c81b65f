"""Notices ranks whose returned dataset is not rank 0's, and so is not stored."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ...protocol.failure import name_ranks
from ...protocol.wire import Message


@dataclass(frozen=True)
class DatasetsReturned(Message):
    """From a rank to the round's first pod."""

    rank: int
    digests: dict[str, str]
    """By position in the return value."""


def warnings(returned: Iterable[DatasetsReturned]) -> Iterator[str]:
    by_rank = {each.rank: each.digests for each in returned}
    differing = defaultdict(list)
    for rank, digests in by_rank.items():
        for position, digest in digests.items():
            if digest != by_rank.get(0, {}).get(position):
                differing[position].append(rank)
    for position, ranks in differing.items():
        yield (
            f"Output {position} holds only rank 0's data. That of {name_ranks(ranks)} is different, and is not stored. "
            "To keep every rank's rows, let each write a Parquet file, named after its rank, into a directory, and "
            'return StructuredDataset(uri=directory, file_format="parquet").'
        )

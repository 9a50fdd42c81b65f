"""The last phase of a round whose task returns files: the pods store theirs, step by step."""

from __future__ import annotations

from collections.abc import Sequence
from typing import get_args

from ...protocol.actions import Action, Send
from ...protocol.messages import CollectFiles, CollectionStep, PodAssignment, ReturnedFiles


class Collection:
    def __init__(self, round: int, files: ReturnedFiles, assignments: Sequence[PodAssignment]) -> None:
        self._round = round
        self._prefix = files.prefix
        self.pods = [assignment.index for assignment in (assignments if files.has_directory else assignments[:1])]
        self._steps: list[CollectionStep] = list(get_args(CollectionStep))
        self._step: CollectionStep | None = None
        self._busy: set[int] = set()

    @property
    def is_complete(self) -> bool:
        return not (self._steps or self._busy)

    def collected(self, index: int, step: CollectionStep) -> None:
        if step == self._step:
            self._busy.discard(index)

    def advance(self) -> list[Action]:
        if self._busy or not self._steps:
            return []
        self._step, self._busy = self._steps.pop(0), set(self.pods)
        return [Send(index, CollectFiles(self._round, self._step, self._prefix, len(self.pods))) for index in self.pods]

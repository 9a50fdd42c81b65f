"""Whom to test against whom, and whose fault it is when a test between two pods fails."""

from __future__ import annotations

import collections
import statistics
from collections.abc import Collection, Iterable, Mapping, Sequence

Pair = tuple[int, int]

ALL_LINKS_UP_TO = 9
_MOST_LINKS_FOLLOWED_UP = 4
_MOST_PEERS_OF_A_SUSPECT = 256
_MOST_ROUNDS = 6
_MOST_ROUNDS_WITHOUT_A_PASS = 3
# Two bad pods cannot spoil three separate pairs.
_PODS_IN_THREE_PAIRS = 6
_SLOW_FACTOR = 2.0
_SLOW_ALL_REDUCE_MARGIN = 0.05


def pair(one: int, other: int) -> Pair:
    return (one, other) if one < other else (other, one)


def sample_links(pods: Sequence[int]) -> set[Pair]:
    """All links of a small job. In a large one each pod has at most eight, to near and to distant pods."""
    count = len(pods)
    steps = range(1, count // 2 + 1) if count <= ALL_LINKS_UP_TO else (1, 2, count // 3, count // 2)
    return {pair(pod, pods[(at + step) % count]) for at, pod in enumerate(pods) for step in steps}


def follow_up_links(pods: Sequence[int], broken: Collection[Pair], tried: Collection[Pair]) -> set[Pair]:
    """The broken links once more. Where they are too few to show a pattern, their ends also try the other pods."""
    suspects = {pod for link in broken for pod in link} if len(broken) <= _MOST_LINKS_FOLLOWED_UP else set()
    others = pods[:: len(pods) // _MOST_PEERS_OF_A_SUSPECT + 1]
    wider = {pair(suspect, other) for suspect in suspects for other in others if other != suspect}
    return {*broken, *wider.difference(tried)}


def peers_in(links: Iterable[Pair]) -> dict[int, list[int]]:
    peers = collections.defaultdict(list)
    for one, other in sorted(links):
        peers[one].append(other)
        peers[other].append(one)
    return dict(peers)


def blame_links(broken: Collection[Pair]) -> set[int]:
    """A pod is at fault if it is cut off from two or more pods that are each better connected than it is."""
    peers = peers_in(broken)
    return {pod for pod, lost in peers.items() if sum(len(peers[other]) < len(lost) for other in lost) >= 2}


def cover(links: Collection[Pair]) -> set[int]:
    """Few pods without which none of `links` is needed, by preference those that come last."""
    peers = peers_in(links)
    left_out: set[int] = set()
    for pod in sorted(peers, key=lambda pod: (len(peers[pod]), pod), reverse=True):
        if not left_out.issuperset(peers[pod]):
            left_out.add(pod)
    return left_out


def stragglers(seconds: Mapping[int, float], margin: float) -> dict[int, float]:
    """Those that took over twice the median and `margin` more, each with its multiple of the median."""
    if len(seconds) < 3 or (median := statistics.median_low(seconds.values())) <= 0:
        return {}
    return {pod: taken / median for pod, taken in seconds.items() if taken > _SLOW_FACTOR * median + margin}


class Pairing:
    """Rounds of all-reduces in pairs. One pass clears a pod; two failures, one beside a cleared pod, convict it."""

    def __init__(self, pods: Sequence[int]) -> None:
        self._pods = list(pods)
        self._rounds = 0
        self._met: dict[int, set[int]] = {pod: set() for pod in pods}
        self._passes: collections.Counter[int] = collections.Counter()
        self._best: dict[int, float] = {}
        self.failed: set[Pair] = set()

    def record(self, pods: Pair, seconds: float | None) -> None:
        """None for a failure."""
        for pod, partner in (pods, pods[::-1]):
            self._met[pod].add(partner)
            if seconds is not None:
                self._passes[pod] += 1
                self._best[pod] = min(seconds, self._best.get(pod, seconds))
        if seconds is None:
            self.failed.add(pods)

    def next_round(self) -> list[Pair]:
        """Pairs that share no pod. Empty once nothing more can be learnt."""
        hopeless = 1 if len(self._pods) >= _PODS_IN_THREE_PAIRS else _MOST_ROUNDS_WITHOUT_A_PASS
        if self._rounds >= (_MOST_ROUNDS if self._best else hopeless):
            return []
        self._rounds += 1
        slow, guilty = self._slow(), self.guilty
        suspects = [pod for pod in self._pods if pod not in self._best and pod not in guilty]
        suspects.sort(key=lambda pod: len(self._met[pod]))
        suspects += [pod for pod in slow if self._passes[pod] == 1]
        good = [pod for pod in self._best if pod not in slow]
        pairs = []
        while suspects:
            suspect = suspects.pop(0)
            # Two suspects learn little from each other, so they meet only while no pod is known to be good.
            partners = good if self._best else suspects
            partner = next((pod for pod in partners if pod not in self._met[suspect]), None)
            if partner is not None:
                partners.remove(partner)
                pairs.append(pair(suspect, partner))
        return pairs

    @property
    def guilty(self) -> set[int]:
        if not self._best:
            count = len(self._pods)
            all_failed = count >= 3 and len(self.failed) == count * (count - 1) // 2
            return set(self._pods) if all_failed or (self.failed and count >= _PODS_IN_THREE_PAIRS) else set()
        return {
            pod
            for pod, met in self._met.items()
            if pod not in self._best and len(met) >= 2 and any(partner in self._best for partner in met)
        }

    @property
    def undecided(self) -> set[Pair]:
        """Failures that no guilty pod explains, and after which one of the two has not been cleared."""
        guilty = self.guilty
        return {pods for pods in self.failed if guilty.isdisjoint(pods) and not all(p in self._best for p in pods)}

    @property
    def slow(self) -> dict[int, float]:
        """Pods that were slow with two partners."""
        return {pod: factor for pod, factor in self._slow().items() if self._passes[pod] >= 2}

    def _slow(self) -> dict[int, float]:
        return stragglers(self._best, _SLOW_ALL_REDUCE_MARGIN)

"""Work as rounds, in each of which every rank takes one pack.

ZeRO gathers weights or reduces gradients in each pass, so a round lasts as long as its dearest pack. Ranks with equal
totals would still wait for each other in every round: a quarter of the time, on long trajectories.
"""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import NamedTuple

from kdhpc.data.cost import CostModel
from kdhpc.data.dividing import Neighbours, share_trees, split_into_packs
from kdhpc.data.tree import Tree

ROUND_COST = 1000  # assumed, beside its work: launching kernels, and reducing gradients
SLACKS = (1, 1.02, 1.05, 1.1, 1.2, 1.35)  # limits to try for a round's cost, over that of an even split
ROUNDS_AHEAD = 4

Plan = list[list[list[int]]]  # for each rank, its packs, as indices of trees


def step_cost(costs: Iterable[Iterable[float]], each_round: float = 0) -> float:
    """From the costs of each rank's packs, which it takes dearest first."""
    rounds = zip_longest(*(sorted(own, reverse=True) for own in costs), fillvalue=0.0)
    return sum(max(packs) + each_round for packs in rounds)


def plan_step(trees: Sequence[Tree], ranks: int, budget: int, cost: CostModel) -> Plan:
    """A training step, by the quicker of two plans: one keeps common prefixes together, one levels each round."""
    shares = share_trees(trees, ranks, cost)
    together = [
        [[own[i] for i in pack] for pack in split_into_packs([trees[i] for i in own], budget)] for own in shares
    ]
    if ranks == 1 or max(map(len, together)) <= 1:
        return together
    neighbours = Neighbours(trees, cost)
    levelled = _Leveller(trees, ranks, budget, cost, neighbours.common).in_rounds()
    return min(together, levelled, key=lambda plan: step_cost((map(neighbours.load, own) for own in plan), ROUND_COST))


def level_packs(trees: Sequence[Tree], count: int, budget: int, cost: CostModel) -> list[list[int]]:
    """One rank's trees in packs of like cost, dearest first: about `count`, or as many more as `budget` needs."""
    neighbours = Neighbours(trees, cost)
    plans = split_into_packs(trees, budget), _Leveller(trees, 1, budget, cost, neighbours.common).in_packs(count)
    best = min(plans, key=lambda packs: max(count, len(packs)) * max(map(neighbours.load, packs)))
    return sorted(best, key=neighbours.load, reverse=True)


class _Item(NamedTuple):
    """A tree without the prefix that all have. Whole numbers, so that every rank comes to the same plan."""

    cost: int
    nodes: int
    number: int


class _Round(NamedTuple):
    packs: list[list[int]]
    cost: int
    left: list[_Item]  # cheapest first


class _Leveller:
    def __init__(self, trees: Sequence[Tree], ranks: int, budget: int, cost: CostModel, shared: int) -> None:
        prefix = int(cost.of_prefix(shared))
        self._items = sorted(_Item(int(cost.of_tree(t)) - prefix, len(t) - shared, n) for n, t in enumerate(trees))
        self._ranks, self._room, self._fixed = ranks, max(1, budget - shared), prefix + ROUND_COST

    def in_packs(self, count: int) -> list[list[int]]:
        """For one rank, at the lowest limit that needs no more packs than `count`, or than the budget does."""

        def filled(limit: int) -> list[list[int]]:
            packs, left = [], self._items
            while left:
                [pack], _, left = self._fill(left, limit)
                packs.append(pack)
            return packs

        dearest, total = self._items[-1].cost, sum(item.cost for item in self._items)
        count, limits = max(count, len(filled(total))), range(dearest, total, total // (200 * count) + 1)
        place = bisect_left(limits, True, key=lambda limit: len(filled(limit)) <= count)
        return filled(limits[place] if place < len(limits) else total)

    def in_rounds(self) -> Plan:
        rounds, left = [], self._items
        while left:
            best = min((self._fill(left, limit) for limit in self._limits(left)), key=self._outlook)
            rounds.append(best.packs)
            left = best.left
        return [list(filter(None, packs)) for packs in zip(*rounds, strict=True)]

    def _even(self, items: list[_Item]) -> tuple[float, float]:
        """A rank's work and its number of packs, if trees could be cut anywhere."""
        return sum(i.cost for i in items) / self._ranks, sum(i.nodes for i in items) / self._ranks / self._room

    def _limits(self, items: list[_Item]) -> list[int]:
        work, packs = self._even(items)
        even = (int(work / (int(packs) + more) * slack) for more in (1, 2, 3) for slack in SLACKS)
        return sorted({max(items[-1].cost, limit) for limit in (0, *even)})

    def _fill(self, items: list[_Item], limit: int) -> _Round:
        """Each rank's pack takes the dearest tree that fits, again and again."""
        left, packs, least_slack = list(items), [], limit
        for _ in range(self._ranks):
            pack: list[int] = []
            slack, room, place = limit, self._room, len(left)
            while (place := bisect_left(left, (slack + 1,), hi=place) - 1) >= 0:
                if left[place].nodes <= room or not pack:
                    cost, nodes, number = left.pop(place)
                    slack, room = slack - cost, room - nodes
                    pack.append(number)
            packs.append(pack)
            least_slack = min(least_slack, slack)
        return _Round(packs, limit - least_slack + self._fixed, left)

    def _outlook(self, first: _Round) -> float:
        """The cost from this round on: a few more that are as short as can be, and an even split of the rest."""
        total, left = first.cost, first.left
        for _ in range(ROUNDS_AHEAD):
            if left:
                _, cost, left = self._fill(left, left[-1].cost)
                total += cost
        work, packs = self._even(left)
        return total + work + packs * self._fixed

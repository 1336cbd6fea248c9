"""What a forward pass costs, in units of one token's work in the linear layers.

How conversations are divided among packs and ranks.

Work as rounds, in each of which every rank takes one pack.

ZeRO gathers weights or reduces gradients in each pass, so a round lasts as long as its dearest pack. Ranks with equal
totals would still wait for each other in every round: a quarter of the time, on long trajectories.
"""

import heapq
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import pairwise, zip_longest
from typing import Any, NamedTuple

import numpy as np

from kdhpc.data.tree import Tree, common_prefix, prefix_order


class CostModel(NamedTuple):
    """Its methods take numbers, or arrays of them."""

    pair: float  # of attention between one query and one key
    target: float = 0.0  # of the head on one target

    def of(self, nodes: Any, pairs: Any, targets: Any = 0) -> Any:
        return nodes + self.pair * pairs + self.target * targets

    def of_prefix(self, length: Any) -> Any:
        return self.of(length, length * (length - 1) / 2)

    def of_nodes(self, depth: np.ndarray, targets: int = 0) -> float:
        return self.of(len(depth), int(depth.sum(dtype=np.int64)), targets)

    def of_tree(self, tree: Tree) -> float:
        return self.of_nodes(tree.depth, int(np.count_nonzero(tree.kinds)))


class Neighbours:
    """Trees in an order that keeps common prefixes together, and what any of them cost in one pack."""

    def __init__(self, trees: Sequence[Tree], cost: CostModel) -> None:
        self.order, shared = _in_prefix_order(trees)
        self.common = int(shared[1:].min()) if len(trees) > 1 else 0  # the prefix that all have
        self.costs = np.array([cost.of_tree(trees[index]) for index in self.order])
        self.saved = cost.of_prefix(shared)  # by each one, after the one before
        self._places = np.argsort(self.order)

    def load(self, indices: Iterable[int]) -> float:
        places = sorted(self._places[index] for index in indices)
        return self.costs[places].sum() - sum(self.saved[a + 1 : b + 1].min() for a, b in pairwise(places))


def split_into_packs(trees: Sequence[Tree], budget: int, merged: bool = True) -> list[list[int]]:
    """Few packs of even size, with common prefixes together. Only a tree that is alone may exceed `budget` nodes.

    Without `merged`, each path counts in full, as it does for a model that takes one path at a time.
    """
    order, shared = _in_prefix_order(trees)
    if merged:
        sizes = [len(trees[index]) for index in order]
    else:
        sizes, shared = [sum(len(nodes) for nodes, _ in trees[index].paths()) for index in order], shared * 0
    saved = shared.tolist()
    starts = _even_cuts(sizes, saved, len(_cuts(sizes, saved, budget)), budget)
    return [order[start:stop] for start, stop in pairwise([*starts, len(order)])]


def share_by_cost(costs: Sequence[float] | np.ndarray, shares: int) -> list[list[int]]:
    """Indices in `shares` lists of about the same cost: the dearest first, each to the lightest share."""
    members: list[list[int]] = [[] for _ in range(shares)]
    loads = [(0.0, share) for share in range(shares)]
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        load, share = loads[0]
        members[share].append(index)
        heapq.heapreplace(loads, (load + costs[index], share))
    return [sorted(indices) for indices in members]


def share_trees(trees: Sequence[Tree], shares: int, cost: CostModel) -> list[list[int]]:
    """Indices in `shares` lists that cost about the same once each has merged its common prefixes."""
    if shares == 1 or not trees:
        return [list(range(len(trees))) for _ in range(shares)]
    near = Neighbours(trees, cost)
    # Neighbours together is best where groups of trees share much; dealing them out, where lengths differ much.
    starts = _even_cuts(near.costs.tolist(), near.saved.tolist(), shares, int(near.costs.sum()) + 1)
    together = np.searchsorted(starts, np.arange(len(trees)), side="right") - 1
    plans = [
        [sorted(near.order[place] for place in np.flatnonzero(owners == share)) for share in range(shares)]
        for owners in (together, _deal(near.costs, near.saved, shares))
    ]
    return min(plans, key=lambda plan: max(map(near.load, plan)))


def _in_prefix_order(trees: Sequence[Tree]) -> tuple[list[int], np.ndarray]:
    """The trees in prefix order, and how many tokens each is sure to share with the one before."""
    firsts = [tree.tokens[: [*tree.branch_starts[1:2], len(tree)][0]] for tree in trees]
    order = prefix_order(firsts)
    shared = np.zeros(len(order), np.int64)
    shared[1:] = [common_prefix(firsts[before], firsts[after]) for before, after in pairwise(order)]
    return order, shared


def _cuts(costs: Sequence[float], saved: Sequence[float], limit: float) -> list[int]:
    """Where groups begin when each is filled up to `limit`. An item costs less after its neighbour."""
    starts, load = [], float("inf")
    for index, cost in enumerate(costs):
        load += cost - saved[index]
        if load > limit:
            starts.append(index)
            load = cost
    return starts


def _even_cuts(costs: Sequence[float], saved: Sequence[float], groups: int, limit: int) -> list[int]:
    """The cuts at the lowest limit that still gives at most `groups`."""
    too_low = 0
    while limit - too_low > 1:
        middle = (limit + too_low) // 2
        if len(_cuts(costs, saved, middle)) <= groups:
            limit = middle
        else:
            too_low = middle
    return _cuts(costs, saved, limit)


def _deal(costs: np.ndarray, saved: np.ndarray, shares: int) -> np.ndarray:
    """Each item's share: the dearest first, to where it ends soonest, given the prefixes that are already there."""
    owners = np.full(len(costs), shares)
    loads = np.zeros(shares)
    for place in np.argsort(-costs, kind="stable"):
        before, after = np.minimum.accumulate(saved[place:0:-1])[::-1], np.minimum.accumulate(saved[place + 1 :])
        savings = np.zeros(shares + 1)
        np.maximum.at(savings, owners, np.concatenate([before, [0], after]))
        ends = loads + costs[place] - savings[:shares]
        owners[place] = ends.argmin()
        loads[owners[place]] = ends.min()
    return owners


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

"""Divides conversations among ranks and packs.

Trees are sorted by their tokens, so that those with a common prefix are neighbours. What any of them cost in one pack
is then the sum of their own costs, less the prefix that each shares with the one before it. Sorting reads each tree
once, and all planning after that works on a few numbers for each tree.

ZeRO gathers weights or reduces gradients in every micro-batch, so each lasts as long as it does on the slowest rank.
Ranks with equal totals would still wait for each other: a quarter of the time, on long trajectories. `plan_step`
therefore also tries a plan that gives all ranks packs of like cost in each micro-batch, and takes the quicker one.
"""

import heapq
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import pairwise, zip_longest
from typing import Any, NamedTuple

import numpy as np

from kdhpc.data.tree import Merge, Tree, common_prefix, prefix_order

MICRO_BATCH_OVERHEAD = 1000  # assumed, in tokens' work: launching kernels, and reducing gradients
SLACKS = (1, 1.02, 1.05, 1.1, 1.2, 1.35)  # limits to try for a micro-batch's cost, over that of an even split
LOOKAHEAD = 4  # micro-batches

Plan = list[list[list[int]]]  # for each rank, its packs, as indices of trees


class CostModel(NamedTuple):
    """What a forward pass costs, in units of one token's work in the linear layers. It takes numbers or arrays."""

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


def plan_step(trees: Sequence[Tree], ranks: int, budget: int, cost: CostModel, merge: Merge = "across_trees") -> Plan:
    """The final packs of a training step. Only a tree that is alone in its pack may exceed `budget` nodes."""
    index = _PrefixIndex(trees, cost, merge)
    together = [index.packs(share, budget) for share in index.shares(ranks)]
    if ranks == 1 or max(map(len, together)) <= 1:
        return together
    levelled = [list(map(index.sorted, packs)) for packs in _Leveller(index, ranks, budget).plan()]
    return min(together, levelled, key=lambda plan: step_cost((map(index.cost, p) for p in plan), MICRO_BATCH_OVERHEAD))


def step_cost(costs: Iterable[Iterable[float]], overhead: float = 0) -> float:
    """The sum of the slowest rank's cost in each micro-batch, from the costs of each rank's packs, slowest first."""
    micro_batches = zip_longest(*(sorted(own, reverse=True) for own in costs), fillvalue=0.0)
    return sum(max(packs) + overhead for packs in micro_batches)


def split_into_packs(trees: Sequence[Tree], budget: int, merge: Merge = "across_trees") -> list[list[int]]:
    """One rank's trees in few packs of even size, with common prefixes together."""
    return plan_step(trees, 1, budget, CostModel(0), merge)[0]


def level_packs(trees: Sequence[Tree], count: int, budget: int, cost: CostModel) -> list[list[int]]:
    """One rank's trees in packs of like cost, slowest first: about `count`, or as many more as `budget` needs."""
    index = _PrefixIndex(trees, cost, "across_trees")
    plans = index.packs(range(len(trees)), budget), _Leveller(index, 1, budget).packs(count)
    best = min(plans, key=lambda packs: max(count, len(packs)) * max(map(index.cost, packs)))
    return sorted(best, key=index.cost, reverse=True)


def share_trees(trees: Sequence[Tree], shares: int, cost: CostModel, merge: Merge = "across_trees") -> list[list[int]]:
    """Indices in `shares` lists that cost about the same once each has merged its common prefixes."""
    return [list(range(len(trees)))] if shares == 1 else _PrefixIndex(trees, cost, merge).shares(shares)


def share_by_cost(costs: Sequence[float] | np.ndarray, shares: int) -> list[list[int]]:
    """Indices in `shares` lists of about the same cost: the costliest first, each to the lightest share."""
    members: list[list[int]] = [[] for _ in range(shares)]
    loads = [(0.0, share) for share in range(shares)]
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        load, share = loads[0]
        members[share].append(index)
        heapq.heapreplace(loads, (load + costs[index], share))
    return [sorted(indices) for indices in members]


class _PrefixIndex:
    """Trees in prefix order, with the size and cost of each. The arrays are by place in that order."""

    def __init__(self, trees: Sequence[Tree], cost: CostModel, merge: Merge) -> None:
        first_paths = [tree.tokens[: [*tree.branch_starts[1:2], len(tree)][0]] for tree in trees]
        self.order, self.cost_model = prefix_order(first_paths), cost
        self._places = np.argsort(self.order).tolist()
        ordered = [trees[number] for number in self.order]
        if merge == "never":
            ordered = list(map(_unmerged, ordered))
        self.nodes, self.costs = list(map(len, ordered)), np.array(list(map(cost.of_tree, ordered)))
        self.shared = np.zeros(len(trees), np.int64)  # the tokens that each is sure to share with the one before
        if merge == "across_trees":
            self.shared[1:] = [common_prefix(first_paths[a], first_paths[b]) for a, b in pairwise(self.order)]

    def sorted(self, trees: Iterable[int]) -> list[int]:
        return sorted(trees, key=self._places.__getitem__)

    def cost(self, trees: Iterable[int]) -> float:
        """What `trees` cost in one pack."""
        places, shared = self._select(trees)
        return self.costs[places].sum() - sum(map(self.cost_model.of_prefix, shared))

    def packs(self, trees: Iterable[int], budget: int) -> list[list[int]]:
        places, shared = self._select(trees)
        sizes = [self.nodes[place] for place in places]
        starts = _even_cuts(sizes, shared, len(_cuts(sizes, shared, budget)), budget)
        return [[self.order[place] for place in places[a:b]] for a, b in pairwise([*starts, len(places)])]

    def shares(self, count: int) -> list[list[int]]:
        if count == 1 or not self.order:
            return [list(self.order) for _ in range(count)]
        # Neighbours together is best where groups of trees share much; dealing them out, where lengths differ much.
        saved = self.cost_model.of_prefix(self.shared)
        starts = _even_cuts(self.costs.tolist(), saved.tolist(), count, int(self.costs.sum()) + 1)
        together = np.searchsorted(starts, np.arange(len(self.order)), side="right") - 1
        plans = [
            [sorted(self.order[place] for place in np.flatnonzero(owners == share)) for share in range(count)]
            for owners in (together, _deal(self.costs, saved, count))
        ]
        return min(plans, key=lambda plan: max(map(self.cost, plan)))

    def _select(self, trees: Iterable[int]) -> tuple[list[int], list[int]]:
        """The places of `trees` in order, and the tokens that each shares with the one before it among them."""
        places = sorted(self._places[number] for number in trees)
        return places, [0, *(int(self.shared[a + 1 : b + 1].min()) for a, b in pairwise(places))]


def _unmerged(tree: Tree) -> Tree:
    """The tree's paths, each in full, end to end."""
    nodes, masks = map(np.concatenate, zip(*tree.paths(), strict=True))
    return Tree(tree.tokens[nodes], tree.kinds[nodes] * masks, tree.depth[nodes])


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
    lowest = bisect_left(range(limit), True, lo=1, key=lambda tried: len(_cuts(costs, saved, tried)) <= groups)
    return _cuts(costs, saved, lowest)


def _deal(costs: np.ndarray, saved: np.ndarray, shares: int) -> np.ndarray:
    """Each item's share: the costliest first, to where it ends soonest, given the prefixes that are already there."""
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


class _Item(NamedTuple):
    """A tree without the prefix that all have. It holds whole numbers, so that every rank comes to the same plan."""

    cost: int
    nodes: int
    number: int


class _Filled(NamedTuple):
    packs: list[list[int]]  # of one micro-batch, a pack for each rank
    cost: int  # of the slowest
    left: list[_Item]  # cheapest first


class _Leveller:
    """Fills one micro-batch after another with packs of like cost, by first fit in decreasing order of cost."""

    def __init__(self, index: _PrefixIndex, ranks: int, budget: int) -> None:
        shared = int(min(index.shared[1:], default=0))
        prefix = int(index.cost_model.of_prefix(shared))
        trees = zip(index.costs, index.nodes, index.order, strict=True)
        self._items = sorted(_Item(int(cost) - prefix, nodes - shared, number) for cost, nodes, number in trees)
        self._ranks, self._room, self._fixed = ranks, max(1, budget - shared), prefix + MICRO_BATCH_OVERHEAD

    def plan(self) -> Plan:
        micro_batches, left = [], self._items
        while left:
            packs, _, left = min((self._fill(left, limit) for limit in self._limits(left)), key=self._estimated_total)
            micro_batches.append(packs)
        return [list(filter(None, packs)) for packs in zip(*micro_batches, strict=True)]

    def packs(self, count: int) -> list[list[int]]:
        """For one rank, at the lowest limit that needs no more packs than `count`, or than the budget does."""

        def filled(limit: int) -> list[list[int]]:
            packs, left = [], self._items
            while left:
                [pack], _, left = self._fill(left, limit)
                packs.append(pack)
            return packs

        costliest, total = self._items[-1].cost, sum(item.cost for item in self._items)
        count, limits = max(count, len(filled(total))), range(costliest, total, total // (200 * count) + 1)
        place = bisect_left(limits, True, key=lambda limit: len(filled(limit)) <= count)
        return filled(limits[place] if place < len(limits) else total)

    def _even(self, items: list[_Item]) -> tuple[float, float]:
        """A rank's work and its number of packs, if trees could be cut anywhere."""
        return sum(i.cost for i in items) / self._ranks, sum(i.nodes for i in items) / self._ranks / self._room

    def _limits(self, items: list[_Item]) -> list[int]:
        work, packs = self._even(items)
        even = (int(work / (int(packs) + more) * slack) for more in (1, 2, 3) for slack in SLACKS)
        return sorted({max(items[-1].cost, limit) for limit in (0, *even)})

    def _fill(self, items: list[_Item], limit: int) -> _Filled:
        """Each rank's pack takes the costliest tree that fits, again and again."""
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
        return _Filled(packs, limit - least_slack + self._fixed, left)

    def _estimated_total(self, first: _Filled) -> float:
        """The cost from this micro-batch on: a few more that are as short as can be, and an even split of the rest."""
        total, left = first.cost, first.left
        for _ in range(LOOKAHEAD):
            if left:
                _, cost, left = self._fill(left, left[-1].cost)
                total += cost
        work, packs = self._even(left)
        return total + work + packs * self._fixed

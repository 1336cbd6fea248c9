"""How conversations are divided among packs and ranks."""

import heapq
from collections.abc import Iterable, Sequence
from itertools import pairwise

import numpy as np

from kdhpc.data.cost import CostModel
from kdhpc.data.tree import Tree, common_prefix, prefix_order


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

"""Conversations merged into what one forward pass takes, and how they are divided among packs and ranks."""

import heapq
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from kdhpc.data.tree import Tree, common_prefix, merge_paths, prefix_order

Grouping = Callable[[int, int], Hashable]  # from a path's number and length to the pass that takes it


@dataclass(frozen=True)
class Pack:
    """A token forest in depth-first order. Targets are the trees' own, end to end, in the order of `Tree.targets`."""

    tokens: np.ndarray  # int32 [nodes]
    depth: np.ndarray  # int32 [nodes]
    real: np.ndarray  # bool [nodes]: not padding
    predictors: np.ndarray  # int64 [targets]: the node whose state predicts each target
    labels: np.ndarray  # int64 [targets]
    kinds: np.ndarray  # uint8 [targets]
    nodes_of: list[np.ndarray]  # for each tree, its nodes in the pack
    target_counts: list[int]
    passes: list[tuple[int, int]]  # ranges of nodes that the model takes apart from each other; usually one
    align: int  # branches begin and end at multiples of this

    def __len__(self) -> int:
        return len(self.tokens)


def make_pack(trees: Sequence[Tree], align: int = 1, multiple: int = 1, grouping: Grouping | None = None) -> Pack:
    """Merges `trees` at their common prefixes, and pads each pass to a `multiple`. No trees give padding alone."""
    paths = [(number, nodes, mask) for number, tree in enumerate(trees) for nodes, mask in tree.paths()]
    groups: dict[Hashable, list[int]] = {}
    for index, (_, nodes, _) in enumerate(paths):
        groups.setdefault(grouping(index, len(nodes)) if grouping else None, []).append(index)

    placed: dict[int, np.ndarray] = {}  # each path's nodes in the pack
    tokens, depth, passes, size = [], [], [], 0
    for members in list(groups.values()) or [[]]:
        merged, merged_depth, nodes_of = merge_paths([trees[paths[i][0]].tokens[paths[i][1]] for i in members], align)
        shortest = max(len(merged), 2)  # models and compilers treat one token as a special case
        padding = shortest + -shortest % max(multiple, align) - len(merged)
        tokens += [merged, np.zeros(padding, np.int32)]
        depth += [merged_depth, np.arange(padding, dtype=np.int32)]
        placed |= {index: nodes + size for index, nodes in zip(members, nodes_of, strict=True)}
        passes.append((size, size + len(merged) + padding))
        size = passes[-1][1]

    real = np.zeros(size, bool)
    nodes_of = [np.empty(len(tree), np.int64) for tree in trees]
    for index, (number, nodes, _) in reversed(list(enumerate(paths))):  # a shared node is its first path's
        nodes_of[number][nodes] = placed[index]
        real[placed[index]] = True
    predictors = [placed[index][np.flatnonzero(mask) - 1] for index, (_, _, mask) in enumerate(paths)]
    return Pack(
        tokens=np.concatenate(tokens),
        depth=np.concatenate(depth),
        real=real,
        predictors=np.concatenate([np.empty(0, np.int64), *predictors]),
        labels=np.concatenate([np.empty(0, np.int64), *(tree.tokens[tree.targets] for tree in trees)]),
        kinds=np.concatenate([np.empty(0, np.uint8), *(tree.kinds[tree.targets] for tree in trees)]),
        nodes_of=nodes_of,
        target_counts=[len(tree.targets) for tree in trees],
        passes=passes,
        align=align,
    )


def cost_of(depth: np.ndarray, attention_weight: float) -> float:
    """The work on nodes at these depths, in units of one token's linear layers."""
    return len(depth) + attention_weight * float(depth.sum(dtype=np.int64))


def split_into_packs(trees: Sequence[Tree], budget: int, merged: bool = True) -> list[list[int]]:
    """Few packs of even size, with common prefixes together. Only a tree that is alone may exceed `budget` nodes.

    Without `merged`, each path counts in full, as it does for a model that takes one path at a time.
    """
    order, shared = _neighbours(trees)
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


def share_trees(trees: Sequence[Tree], shares: int, attention_weight: float) -> list[list[int]]:
    """Indices in `shares` lists that cost about the same once each has merged its common prefixes."""
    if shares == 1 or not trees:
        return [list(range(len(trees))) for _ in range(shares)]
    order, shared = _neighbours(trees)
    costs = np.array([cost_of(trees[index].depth, attention_weight) for index in order])
    saved = shared + attention_weight * shared * (shared - 1) / 2

    def load(members: np.ndarray) -> float:
        return costs[members].sum() - sum(saved[a + 1 : b + 1].min() for a, b in pairwise(members))

    # Neighbours together is best where groups of trees share much; dealing them out, where lengths differ much.
    starts = _even_cuts(costs.tolist(), saved.tolist(), shares, int(costs.sum()) + 1)
    together = np.searchsorted(starts, np.arange(len(order)), side="right") - 1
    dealt = _deal(costs, saved, shares)
    plans = [[np.flatnonzero(owners == share) for share in range(shares)] for owners in (together, dealt)]
    best = min(plans, key=lambda plan: max(map(load, plan)))
    return [sorted(order[place] for place in members) for members in best]


def _neighbours(trees: Sequence[Tree]) -> tuple[list[int], np.ndarray]:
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

"""Conversations merged into what one forward pass takes."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from kdhpc.data.tree import Tree, merge_paths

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

    @property
    def real_nodes(self) -> int:
        """What counts against a budget. Were padding to count, a full pack would have to recompute its activations."""
        return int(self.real.sum())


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

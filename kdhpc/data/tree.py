"""Conversations as token trees, and trees merged into a pack, which is what one forward pass takes.

A tree is three arrays in depth-first order. It has several paths where a chat template rewrites history. Paths are
merged by sorting them, after which each shares its longest common prefix with the one before it. That takes one sort
and one pass over the tokens.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import xxhash

CONTEXT, PROSE, TOOL_CALL = 0, 1, 2  # a node's kind; all but CONTEXT are supervised

# Where a pack computes a common prefix only once. "within_trees" is for a task that keeps its conversations apart, and
# "never" for a model that takes one path at a time.
Merge = Literal["across_trees", "within_trees", "never"]
Grouping = Callable[[int, int], Hashable]  # from a path's number and length to the pass that takes it


@dataclass(frozen=True)
class Tree:
    """Nodes in depth-first order. A node sees its ancestors, and a supervised one is predicted by its parent."""

    tokens: np.ndarray  # int32 [nodes]
    kinds: np.ndarray  # uint8 [nodes]
    depth: np.ndarray  # int32 [nodes]: the token's position in its path

    @classmethod
    def from_paths(cls, paths: Sequence[tuple[np.ndarray, np.ndarray]]) -> "Tree":
        """From (tokens, kinds) pairs. A node is supervised if any path supervises it."""
        tokens, depth, nodes_of = merge_paths([tokens for tokens, _ in paths])
        kinds = np.zeros(len(tokens), np.uint8)
        for nodes, (_, path_kinds) in zip(nodes_of, paths, strict=True):
            kinds[nodes] = np.maximum(kinds[nodes], path_kinds)
        kinds[depth == 0] = CONTEXT  # nothing predicts a first token
        return cls(tokens, kinds, depth)

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def targets(self) -> np.ndarray:
        """The supervised nodes. Everything that is stored for each target is in this order."""
        return np.flatnonzero(self.kinds)

    @property
    def branch_starts(self) -> np.ndarray:
        """The nodes that are not a child of the node before: one for each path."""
        return np.flatnonzero(np.diff(self.depth, prepend=-2) != 1)

    def paths(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """(nodes, loss mask) from the root to each leaf. A target that paths share is marked in the first alone."""
        starts = self.branch_starts.tolist()
        paths, nodes = [], np.empty(0, np.int64)
        for start, stop in zip(starts, [*starts[1:], len(self)], strict=False):
            nodes = np.concatenate([nodes[: self.depth[start]], np.arange(start, stop)])
            paths.append((nodes, (self.kinds[nodes] != CONTEXT) & (nodes >= start)))
        return paths

    def parents(self) -> np.ndarray:
        """Each node's parent; -1 for a root."""
        parents = np.arange(len(self)) - 1
        for start, (nodes, _) in zip(self.branch_starts, self.paths(), strict=True):
            parents[start] = nodes[self.depth[start] - 1] if self.depth[start] else -1
        return parents

    def cut(self, max_tokens: int) -> tuple["Tree", np.ndarray]:
        """The tree of the targets before position `max_tokens`, and which of this tree's targets those are."""
        keep = np.zeros(len(self), bool)
        for nodes, _ in self.paths():
            supervised = np.flatnonzero(self.kinds[nodes[:max_tokens]])
            keep[nodes[: supervised[-1] + 1 if len(supervised) else 0]] = True
        return Tree(self.tokens[keep], self.kinds[keep], self.depth[keep]), keep[self.targets]

    def digest(self) -> bytes:
        """16 bytes that cover all that the teacher's targets depend on."""
        digest = xxhash.xxh3_128(self.tokens.astype("<i4").tobytes())
        digest.update(self.depth.astype("<i4").tobytes())
        digest.update((self.kinds != CONTEXT).tobytes())
        return digest.digest()


def common_prefix(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length


def prefix_order(paths: Sequence[np.ndarray]) -> list[int]:
    """An order in which paths with a common prefix are neighbours."""
    return sorted(range(len(paths)), key=lambda index: paths[index].astype(">i4").tobytes())


def merge_paths(paths: Sequence[np.ndarray], align: int = 1) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
    """The forest of `paths` as (tokens, depth), and each path's nodes in it.

    With `align`, paths share whole blocks of that size, and each branch is padded to whole blocks with token 0.
    """
    tokens, depth = [np.empty(0, np.int32)], [np.empty(0, np.int32)]
    nodes_of: list[np.ndarray] = [np.empty(0, np.int64)] * len(paths)
    previous, nodes, size = tokens[0], np.empty(0, np.int64), 0
    for index in prefix_order(paths):
        path = paths[index]
        shared = common_prefix(previous, path)
        if shared < len(path):
            shared -= shared % align
            padding = -len(path) % align
            tokens += [path[shared:], np.zeros(padding, np.int32)]
            depth.append(np.arange(shared, len(path) + padding, dtype=np.int32))
            nodes = np.concatenate([nodes[:shared], np.arange(size, size + len(path) - shared)])
            previous, size = path, size + len(depth[-1])
        nodes_of[index] = nodes[: len(path)]
    return np.concatenate(tokens).astype(np.int32), np.concatenate(depth), nodes_of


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


def make_pack(
    trees: Sequence[Tree],
    align: int = 1,
    multiple: int = 1,
    grouping: Grouping | None = None,
    merge: Merge = "across_trees",
) -> Pack:
    """Merges `trees` at their common prefixes, and pads each pass to a `multiple`. No trees give padding alone."""
    paths = [(number, nodes, mask) for number, tree in enumerate(trees) for nodes, mask in tree.paths()]
    groups: dict[Hashable, dict[int, list[int]]] = {}  # for each pass, the sets of paths that may share prefixes
    for index, (number, nodes, _) in enumerate(paths):
        in_pass = groups.setdefault(grouping(index, len(nodes)) if grouping else None, {})
        in_pass.setdefault({"across_trees": 0, "within_trees": number, "never": index}[merge], []).append(index)

    placed: dict[int, np.ndarray] = {}  # each path's nodes in the pack
    tokens, depth, passes, size = [], [], [], 0
    for in_pass in list(groups.values()) or [{}]:
        start = size
        for members in in_pass.values():
            path_tokens = [trees[paths[index][0]].tokens[paths[index][1]] for index in members]
            merged, merged_depth, nodes_of = merge_paths(path_tokens, align)
            tokens.append(merged)
            depth.append(merged_depth)
            placed |= {index: nodes + size for index, nodes in zip(members, nodes_of, strict=True)}
            size += len(merged)
        shortest = max(size - start, 2)  # models and compilers treat one token as a special case
        padding = start + shortest + -shortest % max(multiple, align) - size
        tokens.append(np.zeros(padding, np.int32))
        depth.append(np.arange(padding, dtype=np.int32))
        size += padding
        passes.append((start, size))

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

"""Who sees whom in a pack: a node attends to itself and its ancestors, as far back as its layer reaches."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

Span = tuple[int, int]


class Run(NamedTuple):
    """Consecutive nodes, each the child of the one before, and the spans that hold the first one's ancestors."""

    start: int
    stop: int
    ancestors: tuple[Span, ...]

    def part(self, start: int, stop: int) -> "Run":
        before = ((self.start, start),) if start > self.start else ()
        return Run(start, stop, self.ancestors + before)


@dataclass(frozen=True)
class Reach:
    """How far back a layer looks: over a sliding window, within a chunk, or (by default) to the root."""

    window: int | None = None
    chunk: int | None = None

    def lowest(self, depth: np.ndarray) -> np.ndarray:
        """The least depth that a node at each of these depths sees."""
        if self.chunk:
            return depth - depth % self.chunk
        return np.maximum(depth - self.window + 1, 0) if self.window else np.zeros_like(depth)


@dataclass(frozen=True)
class Forest:
    depth: np.ndarray  # [nodes], in depth-first order

    @cached_property
    def runs(self) -> list[Run]:
        starts = np.flatnonzero(np.diff(self.depth, prepend=-2) != 1).tolist()
        runs: list[Run] = []
        path: list[Span] = []
        for start, stop in pairwise([*starts, len(self.depth)]):
            ancestors, left = [], int(self.depth[start])
            for first, last in path:
                if left > 0:
                    ancestors.append((first, min(last, first + left)))
                    left -= last - first
            runs.append(Run(start, stop, tuple(ancestors)))
            path = [*ancestors, (start, stop)]
        return runs

    @cached_property
    def ends(self) -> np.ndarray:
        """Where each node's subtree ends. Node j is i or an ancestor of i when j <= i < ends[j]."""
        ends = np.empty(len(self.depth), np.int32)
        for run in self.runs:
            for first, last in (*run.ancestors, (run.start, run.stop)):
                ends[first:last] = run.stop
        return ends

    def runs_over(self, nodes: np.ndarray, gap: int) -> list[Run]:
        """Parts of runs that cover the ascending `nodes`, skipping stretches of more than `gap` nodes."""
        parts = []
        for run in self.runs:
            inside = nodes[np.searchsorted(nodes, run.start) : np.searchsorted(nodes, run.stop)]
            pieces = np.split(inside, np.flatnonzero(np.diff(inside) > gap) + 1) if len(inside) else []
            parts += [run.part(int(piece[0]), int(piece[-1]) + 1) for piece in pieces]
        return parts

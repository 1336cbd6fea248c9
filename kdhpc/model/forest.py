"""Who sees whom in a pack: a node attends to itself and its ancestors, as far back as its layer reaches.

Attention written out, a few queries at a time: any feature on any device, in bounded memory.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from kdhpc.model.memory import to_device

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


MOST_QUERIES = 512
MOST_SCORES = {"cuda": 2**27, "cpu": 2**24}


@torch.compiler.disable
def reference_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    forest: Forest,
    reach: Reach,
    scale: float,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
) -> Tensor:
    def attend_part(part: Run, queries: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> Tensor:
        depth = forest.depth[part.start : part.stop]
        lowest = reach.lowest(depth)
        path = np.concatenate([np.arange(*span) for span in (*part.ancestors, (part.start, part.stop))])
        seen = to_device(path[lowest[0] :], query.device)  # a node's place in its path is its depth
        places = torch.arange(int(lowest[0]), len(path), device=query.device)
        visible = (places >= to_device(lowest, query.device)[:, None]) & (places <= places[-len(depth) :, None])
        own, keys, values = (states.transpose(1, 2) for states in (queries, key[:, seen], value[:, seen]))
        return masked_attention(own, keys, values, visible, scale, softcap, sinks, dropout).transpose(1, 2)

    most_keys = min(int(forest.depth.max()) + 1, (reach.window or reach.chunk or len(forest.depth)) + MOST_QUERIES)
    step = int(np.clip(MOST_SCORES[query.device.type] // (query.shape[2] * most_keys), 16, MOST_QUERIES))
    parts = [run.part(at, min(at + step, run.stop)) for run in forest.runs for at in range(run.start, run.stop, step)]
    outputs = []
    for part, queries in zip(parts, query.split([part.stop - part.start for part in parts], dim=1), strict=True):
        if torch.is_grad_enabled():  # scores are computed again for the backward pass, not kept
            outputs.append(checkpoint(attend_part, part, queries, key, value, sinks, use_reentrant=False))
        else:
            outputs.append(attend_part(part, queries, key, value, sinks))
    return torch.cat(outputs, dim=1)


def masked_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    visible: Tensor,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
    dropout: float,
) -> Tensor:
    """Tensors are [batch, heads, nodes, size] here."""
    key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for states in (key, value))
    if softcap is None and sinks is None:
        return F.scaled_dot_product_attention(query, key, value, visible, dropout, scale=scale)
    scores = (query @ key.mT).float() * scale
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    scores = scores.masked_fill(~visible, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.float().view(1, -1, 1, 1).expand(*scores.shape[:3], 1)], dim=-1)
    weights = F.dropout(scores.softmax(-1)[..., : key.shape[2]], dropout)
    return weights.to(value.dtype) @ value

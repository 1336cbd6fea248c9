"""Attention for a few queries of each decision, such as its slots, in a few padded calls for all decisions."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kdhpc.model.attention import Options
from kdhpc.model.forest import Reach
from kdhpc.model.kernels.chunks import masked_attention
from kdhpc.model.memory import to_device


def padded(rows: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The rows in one matrix, each filled up with its last value, and which places are their own."""
    lengths = np.array([len(row) for row in rows])
    places = np.arange(lengths.max())
    starts = np.cumsum(lengths) - lengths
    return np.concatenate(rows)[starts[:, None] + np.minimum(places, lengths[:, None] - 1)], places < lengths[:, None]


class _Group(NamedTuple):
    """Decisions of about one size, as [decisions, places] of nodes."""

    queries: np.ndarray
    real_queries: np.ndarray
    keys: np.ndarray
    real_keys: np.ndarray


class SlotAttention:
    """Nodes are numbered with the `earlier` ones first, whose keys and values are given, and then the new ones.

    Within a decision, a node sees itself and those of less depth: the prompt and the think slots form a chain, and
    the answer slots are its leaves.
    """

    def __init__(self, queries: list[np.ndarray], keys: list[np.ndarray], depth: np.ndarray, earlier: int) -> None:
        """Each decision's new nodes, and all of its nodes."""
        classes: dict[tuple[int, int], list[int]] = {}
        for number, (asking, seen) in enumerate(zip(queries, keys, strict=True)):
            if len(asking):  # padding within a class is less than half
                classes.setdefault((len(seen).bit_length(), len(asking).bit_length()), []).append(number)
        self._groups = [
            _Group(*padded([queries[n] for n in members]), *padded([keys[n] for n in members]))
            for members in classes.values()
        ]
        self._depth, self._earlier = depth, earlier
        self._visible: dict[tuple[Reach, int], list[Tensor]] = {}

    def to(self, device: torch.device) -> "SlotAttention":
        queries, real, keys = (np.concatenate([group[i].ravel() for group in self._groups]) for i in range(3))
        places = np.zeros(len(self._depth) - self._earlier, np.int64)
        places[queries[real] - self._earlier] = np.flatnonzero(real)
        self._queries, self._keys, self._places = (
            to_device(a, device) for a in (queries - self._earlier, keys, places)
        )
        return self

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        """Tensors are [1, nodes, heads, size]: the new nodes' queries, and all nodes' keys and values."""

        # A CPU takes such small products several times faster in float32. Everywhere, the gradients of a prefix that
        # many decisions share must add up in float32.
        dtype = query.dtype if query.is_cuda else torch.float32

        def grouped(states: Tensor, nodes: Tensor, shapes: list[tuple[int, ...]]) -> list[Tensor]:
            pieces = states.squeeze(0).float().index_select(0, nodes).to(dtype).split(list(map(math.prod, shapes)))
            return [piece.unflatten(0, shape).transpose(1, 2) for piece, shape in zip(pieces, shapes, strict=True)]

        queries = grouped(query, self._queries, [group.queries.shape for group in self._groups])
        keys, values = (grouped(s, self._keys, [group.keys.shape for group in self._groups]) for s in (key, value))
        # Heads that share keys count as more queries of one head, so that no key is copied. Sinks belong to heads.
        fold = query.shape[2] // key.shape[2] if options.sinks is None else 1
        outputs = []
        scale, reach, softcap, sinks, dropout = options
        for asking, seen, held, visible in zip(queries, keys, values, self._masks(reach, fold), strict=True):
            folded = asking.unflatten(1, (-1, fold)).flatten(2, 3)
            output = masked_attention(folded, seen, held, visible, scale, softcap, sinks, dropout)
            outputs.append(output.reshape(*asking.shape[:3], -1).transpose(1, 2).flatten(0, 1))
        return torch.cat(outputs).to(query.dtype).index_select(0, self._places)[None]

    def _masks(self, reach: Reach, fold: int) -> list[Tensor]:
        if (reach, fold) not in self._visible:
            self._visible[reach, fold] = []
            for queries, _, keys, real in self._groups:
                asking, seen = self._depth[queries][:, :, None], self._depth[keys][:, None]
                before = (seen < asking) & (seen >= reach.lowest(asking))
                visible = (before | (queries[:, :, None] == keys[:, None])) & real[:, None]
                self._visible[reach, fold].append(to_device(np.tile(visible[:, None], (fold, 1)), self._keys.device))
        return self._visible[reach, fold]

"""The keys and values of a batch of episodes, and attention over them.

The prefix that all episodes share is held and read once. Beyond it, each has a row of slots of its own.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kdhpc.model.attention import Options
from kdhpc.model.forest import Reach

UNSEEN = -1e30  # finite, so that a query that sees none of the shared keys gives them the weight 0, and no NaN


@dataclass
class Layer:
    shared: list[Tensor]  # keys and values, [1, heads, shared tokens, size]
    own: list[Tensor]  # [rows, heads, slots, size]


@dataclass
class Cache:
    rows: int
    shared: int
    slots: int
    layers: list[Layer] = field(default_factory=list)  # in the order in which the model calls attention

    def grow(self, slots: int) -> None:
        for layer in self.layers:
            layer.own = [F.pad(states, (0, 0, 0, slots - self.slots)) for states in layer.own]
        self.slots = slots

    def reorder(self, places: Tensor, sources: Tensor) -> None:
        for layer in self.layers:
            for states in layer.own:
                states[places] = states[sources]


@dataclass
class Prefill:
    """Watches the usual attention over a pack of prompts, and copies its keys and values into the cache."""

    cache: Cache
    shared_nodes: Tensor
    nodes: Tensor  # the others, once for each row that has them
    rows: Tensor
    slots: Tensor
    calls: int = 0

    def __call__(self, module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any) -> None:
        cache, pair = self.cache, (key, value)
        if self.calls == len(cache.layers):
            own = [states.new_zeros(cache.rows, states.shape[1], cache.slots, states.shape[3]) for states in pair]
            cache.layers.append(Layer([states[:, :, self.shared_nodes].contiguous() for states in pair], own))
        for stored, states in zip(cache.layers[self.calls].own, pair, strict=True):
            stored[self.rows, :, self.slots] = states[0].transpose(0, 1)[self.nodes]
        self.calls += 1


@dataclass
class Extension:
    """New tokens for the first rows, end to end: one each in a decoding step, or the results of calls."""

    cache: Cache
    positions: Tensor  # [tokens]
    rows: Tensor  # [tokens]
    columns: Tensor | None  # [tokens]: the place among its row's new tokens; None if each row has one
    shape: tuple[int, int]  # rows, and the most new tokens in one
    slots: int  # as many as any row has in use
    calls: int = 0
    _biases: dict[tuple[Reach, int], tuple[Tensor | None, Tensor]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._written = self.positions - self.cache.shared

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        """All are [1, tokens, heads, size]."""
        layer, self.calls = self.cache.layers[self.calls], self.calls + 1
        for stored, states in zip(layer.own, (key, value), strict=True):
            stored[self.rows, :, self._written] = states[0]
        (rows, width), heads, size = self.shape, key.shape[2], query.shape[3]
        group = query.shape[2] // heads
        scale, reach, softcap, sinks, _ = options
        if (reach, group) not in self._biases:
            self._biases[reach, group] = self._bias(reach, group)
        shared_bias, own_bias = self._biases[reach, group]

        # Queries that share their keys are read as one longer sequence: [rows, heads, group x width, size].
        queries = self._padded(query[0]).transpose(1, 2).reshape(rows, heads, group * width, size)
        keys, values = (states[:rows, :, : self.slots] for states in layer.own)
        output, lse = _attention(queries, keys, values, own_bias, scale, softcap)
        if self.cache.shared:
            together = queries.transpose(0, 1).reshape(1, heads, -1, size)
            found = _attention(together, layer.shared[0], layer.shared[1], shared_bias, scale, softcap)
            far, far_lse = (part[0].unflatten(1, (rows, -1)).transpose(0, 1) for part in found)
            output = torch.lerp(output.float(), far.float(), (far_lse - lse).sigmoid())
            lse = lse if sinks is None else torch.logaddexp(lse, far_lse)
        if sinks is not None:
            output = output * (lse - sinks.view(heads, group, 1).expand(-1, -1, width).reshape(heads, -1, 1)).sigmoid()
        output = output.to(query.dtype).reshape(rows, heads * group, width, -1).transpose(1, 2)
        return (output[:, 0] if self.columns is None else output[self.rows, self.columns])[None]

    def _padded(self, flat: Tensor) -> Tensor:
        """[tokens, ...] as [rows, width, ...]."""
        if self.columns is None:
            return flat[:, None]
        return flat.new_zeros(*self.shape, *flat.shape[1:]).index_put_((self.rows, self.columns), flat)

    def _bias(self, reach: Reach, group: int) -> tuple[Tensor | None, Tensor]:
        shared = self.cache.shared
        asking = self._padded(self.positions).repeat(1, group)[:, None, :, None]
        asked = torch.arange(shared + self.slots, device=asking.device)
        if reach == Reach():
            return None, (asked[shared:] > asking) * UNSEEN
        lowest = asking - asking % reach.chunk if reach.chunk else asking - (reach.window or 0) + 1
        own = (asked[shared:] > asking) | (asked[shared:] < lowest)
        return (asked[:shared] < lowest.reshape(1, 1, -1, 1)) * UNSEEN, own * UNSEEN


def _attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float, softcap: float | None
) -> tuple[Tensor, Tensor]:
    """The output [batch, heads, queries, size], and the scores' log-sum-exp [batch, heads, queries, 1]."""
    if query.is_cuda or softcap or key.shape != value.shape:
        return _by_products(query, key, value, bias, scale, softcap)
    output, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
        query, key, value, attn_mask=bias, scale=scale
    )
    return output, lse[..., None]


def _by_products(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float, softcap: float | None
) -> tuple[Tensor, Tensor]:
    """A fused kernel would give each head's few queries to one of a GPU's cores. Products spread over the keys."""
    left, right = query.flatten(0, 1), key.flatten(0, 1).transpose(1, 2)
    narrow = query.is_cuda and query.dtype != torch.float32
    scores = torch.bmm(left, right, out_dtype=torch.float32) if narrow else torch.bmm(left.float(), right.float())
    scores = scores.unflatten(0, query.shape[:2]).mul_(scale / (softcap or 1))
    scores = scores.tanh_().mul_(softcap) if softcap else scores
    scores = scores if bias is None else scores.add_(bias)
    weights = scores.softmax(-1)
    lse = scores.amax(-1, keepdim=True) - weights.amax(-1, keepdim=True).log()
    return weights.to(value.dtype) @ value, lse

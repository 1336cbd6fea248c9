"""Decoding on a key-value cache that shares prefixes and lasts across turns, for models on the fast path.

Prompts are read as packs. The prefix that all episodes share is held and attended to once; beyond it, each episode has
a row of slots of its own, and the two attention outputs are merged by their log-sum-exps. No token is read twice, and
episodes that wait or have ended are swapped out of the rows that a step reads. On CUDA a step is a captured graph.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kdhpc.data.packing import Tree, common_prefix
from kdhpc.generation.decoder import CacheFull, Decoder, Policy, Step
from kdhpc.generation.episode import Episode
from kdhpc.model.attention import IMPLEMENTATION, MaskMaker, Options, PackMask, masks_from
from kdhpc.model.compiling import fault_of
from kdhpc.model.kernels import Forest, Reach, attend_few_queries
from kdhpc.model.memory import to_device
from kdhpc.model.structure import text_config
from kdhpc.patches.transformers import using_attention
from kdhpc.progress import fall_back

MASKED = -1e30  # finite, so that a query that sees none of the shared keys gives them the weight 0, and no NaN
BLOCK = 256  # slots are added in these, so that few steps have to be captured
CACHE_SHARE = 0.7  # of the memory; the rest is for one pass's activations
MOST_PACK = 65536
SCORE_BYTES = 12  # a query-key pair's score, weight and bias


class SharedDecoder(Decoder):
    def __init__(self, policy: Policy, waiting: Sequence[Episode]) -> None:
        self._policy, self._device = policy, policy.packed.mesh.device
        self._config = config = text_config(policy.model)
        token_bytes = _cached_values(config) * policy.model.dtype.itemsize
        pair_bytes = config.num_attention_heads * SCORE_BYTES
        spare = policy.memory * (1 - CACHE_SHARE)
        self._most_tokens, self._most_pairs = int(policy.memory * CACHE_SHARE // token_bytes), int(spare // pair_bytes)
        activations = policy.packed.sizes.inference_bytes * policy.model.dtype.itemsize // 2
        self._pack_tokens = max(BLOCK, min(MOST_PACK, int(spare // activations)))

        # An episode's last token is always left to the decoding step, the only pass whose logits are read.
        self._paths: list[np.ndarray] = []
        for episode in waiting:
            path = np.array(episode.tokens[:-1], np.int32)
            if not self._paths:
                self._cache = KVCache(1, len(path), _slots_for(0))
            elif wider := self._with_row(path):
                self._cache = wider
            else:
                break
            self._paths.append(path)
        self.episodes = list(waiting[: len(self._paths)])
        self._order = list(self.episodes)  # by row
        self._seen = {episode: len(episode) - 1 for episode in self.episodes}
        self._replays: dict[int, Step] = {}

    def _with_row(self, path: np.ndarray) -> "KVCache | None":
        """The cache for one more path, unless it would be too large, or mostly padding."""
        shared = min(self._cache.shared, common_prefix(self._paths[0], path))
        lengths = [len(each) - shared for each in (*self._paths, path)]
        cache = KVCache(len(lengths), shared, _slots_for(max(lengths)))
        padded = max(lengths) > 4 * sum(lengths) / len(lengths) + 8 * BLOCK
        return None if padded or shared + cache.rows * cache.slots > self._most_tokens else cache

    def next_tokens(self, episodes: Sequence[Episode]) -> list[int]:
        cache = self._cache
        if not cache.layers:
            self._prefill()
        if (needed := max(map(len, episodes)) - cache.shared) >= cache.slots:
            if cache.rows > 1 and cache.shared + cache.rows * _slots_for(needed) > self._most_tokens:
                raise CacheFull
            self._replays.clear()
            cache.grow(_slots_for(needed))
        while behind := [episode for episode in episodes if self._seen[episode] < len(episode) - 1]:
            self._catch_up(behind)

        # A captured step has a fixed number of rows. The idle ones write to a slot that is not in use yet.
        static = self._policy.capture is not None
        rows = min(cache.rows, max(8, 1 << (len(episodes) - 1).bit_length())) if static else len(episodes)
        self._bring_forward(episodes, rows)
        batch = self._order[:rows]
        columns = [(episode.tokens[-1], self._seen[episode], episode.next_key) for episode in batch]
        inputs = to_device(np.array(columns, np.int64).T.copy(), self._device)
        step = self._replay(inputs) if static else None
        tokens = (
            step(inputs) if step else self._step(max(map(self._seen.__getitem__, batch)) + 1 - cache.shared, inputs)
        )
        self._seen |= {episode: len(episode) for episode in episodes}
        chosen = dict(zip(batch, tokens.tolist(), strict=True))
        return [chosen[episode] for episode in episodes]

    def _replay(self, inputs: Tensor) -> Step | None:
        policy, rows = self._policy, inputs.shape[1]
        if rows not in self._replays and policy.capture is not None:
            step = partial(self._step, self._cache.slots)
            try:
                replay = policy.capture(step, inputs)
                fault = _replay_fault(replay, step, inputs)
            except Exception as error:
                fault = fault_of(error)
            if fault:
                self._replays.clear()
                policy.capture, policy.packed.method = None, replace(policy.packed.method, replays=False)
                fall_back(f"{type(policy.model).__name__} decodes without CUDA graphs, which is slower: {fault}.")
            else:
                self._replays[rows] = replay
        return self._replays.get(rows)

    def _step(self, slots: int, inputs: Tensor) -> Tensor:
        tokens, positions, keys = inputs
        rows = torch.arange(len(tokens), device=self._device)
        attention = CachedAttention(self._cache, positions, rows, None, (len(tokens), 1), slots)
        logits = self._forward(tokens, positions, _attending_by(attention), logits_to_keep=0)
        return self._policy.sample(logits, keys)

    def _prefill(self) -> None:
        packed, shared, device = self._policy.packed, self._cache.shared, self._device
        trees = [Tree(path, np.zeros(len(path), np.uint8), np.arange(len(path), dtype="i4")) for path in self._paths]
        for members in packed.split(trees, self._pack_tokens):
            pack = packed.pack([trees[row] for row in members])
            own = [nodes[shared:] for nodes in pack.nodes_of]
            rows, slots = _rows_and_columns([len(nodes) for nodes in own])
            places = pack.nodes_of[0][:shared], np.concatenate(own), np.array(members)[rows], slots
            shared_nodes, nodes, node_rows, node_slots = (to_device(array, device) for array in places)
            prefill = Prefill(self._cache, shared_nodes, nodes, node_rows, node_slots)
            masks = _watched_by(prefill, partial(packed.method.mask, Forest(pack.depth), pack.align, device))
            tokens, positions = to_device(np.stack([pack.tokens, pack.depth * pack.real]).astype(np.int64), device)
            self._forward(tokens, positions, masks)

    def _catch_up(self, episodes: list[Episode]) -> None:
        """Reads what has been appended to these episodes, or as much of it as fits into one pass."""
        cache = self._cache
        self._bring_forward(episodes, len(episodes))
        batch = self._order[: len(episodes)]
        width = max(1, min(BLOCK, min(self._pack_tokens, self._most_pairs // max(map(len, batch))) // len(batch)))
        pieces = [episode.tokens[self._seen[episode] : len(episode) - 1][:width] for episode in batch]
        rows, columns = _rows_and_columns([len(piece) for piece in pieces])
        positions = np.array([self._seen[episode] for episode in batch])[rows] + columns
        flat = to_device(np.stack([np.concatenate(pieces), positions, rows, columns]), self._device)
        shape, slots = (len(batch), int(columns.max()) + 1), int(positions.max()) + 1 - cache.shared
        attention = CachedAttention(cache, flat[1], flat[2], flat[3], shape, slots)
        self._forward(flat[0], flat[1], _attending_by(attention))
        for episode, piece in zip(batch, pieces, strict=True):
            self._seen[episode] += len(piece)

    def _bring_forward(self, episodes: Sequence[Episode], rows: int) -> None:
        """Swaps rows until these episodes are among the first, so that a pass reads one slice of the cache."""
        wanted, order = set(episodes), self._order
        late = [row for row in range(rows, len(order)) if order[row] in wanted]
        if late:
            free = [row for row in range(rows) if order[row] not in wanted][: len(late)]
            self._cache.reorder(*to_device(np.array([free + late, late + free]), self._device))
            for first, second in zip(free, late, strict=True):
                order[first], order[second] = order[second], order[first]

    def _forward(self, tokens: Tensor, positions: Tensor, masks: MaskMaker, logits_to_keep: int = 1) -> Tensor:
        """Always through the head, so that ranks in lockstep gather the same weights whatever each is doing."""
        with masks_from(masks), using_attention(self._config, IMPLEMENTATION):
            return self._policy.model(
                input_ids=tokens[None],
                position_ids=positions[None],
                attention_mask=torch.ones_like(tokens[None], dtype=torch.bool),
                use_cache=False,
                logits_to_keep=logits_to_keep,
            ).logits[0]


@dataclass
class LayerCache:
    shared: list[Tensor]  # keys and values, [1, heads, shared tokens, size]
    own: list[Tensor]  # [rows, heads, slots, size]


@dataclass
class KVCache:
    rows: int
    shared: int
    slots: int
    layers: list[LayerCache] = field(default_factory=list)  # in the order in which the model calls attention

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

    cache: KVCache
    shared_nodes: Tensor
    nodes: Tensor  # the others, once for each row that has them
    rows: Tensor
    slots: Tensor
    calls: int = 0

    def __call__(self, module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any) -> None:
        cache, pair = self.cache, (key, value)
        if self.calls == len(cache.layers):
            own = [states.new_zeros(cache.rows, states.shape[1], cache.slots, states.shape[3]) for states in pair]
            cache.layers.append(LayerCache([states[:, :, self.shared_nodes].contiguous() for states in pair], own))
        for stored, states in zip(cache.layers[self.calls].own, pair, strict=True):
            stored[self.rows, :, self.slots] = states[0].transpose(0, 1)[self.nodes]
        self.calls += 1


@dataclass
class CachedAttention:
    """New tokens for the first rows, end to end: one each in a decoding step, or the results of calls."""

    cache: KVCache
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
        output, lse = attend_few_queries(queries, keys, values, own_bias, scale, softcap)
        if self.cache.shared:
            together = queries.transpose(0, 1).reshape(1, heads, -1, size)
            found = attend_few_queries(together, layer.shared[0], layer.shared[1], shared_bias, scale, softcap)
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
            return None, (asked[shared:] > asking) * MASKED
        lowest = asking - asking % reach.chunk if reach.chunk else asking - (reach.window or 0) + 1
        own = (asked[shared:] > asking) | (asked[shared:] < lowest)
        return (asked[:shared] < lowest.reshape(1, 1, -1, 1)) * MASKED, own * MASKED


def _slots_for(tokens: int) -> int:
    return (tokens + tokens // 8 + BLOCK // 2) // BLOCK * BLOCK + BLOCK


def _cached_values(config: Any) -> int:
    """Of one token's keys and values in all layers."""
    heads, values = config.num_attention_heads, config.to_dict()
    size = values.get("qk_head_dim") or values.get("head_dim") or config.hidden_size // heads
    return 2 * config.num_hidden_layers * (values.get("num_key_value_heads") or heads) * size


def _replay_fault(replay: Step, step: Step, inputs: Tensor) -> str | None:
    """With other tokens and noise than were captured. Their keys go to the slots that the real step writes next."""
    tokens, positions, keys = inputs
    other = torch.stack([tokens.roll(1) // 2, positions, keys + 1])
    different = int((replay(other).clone() != step(other)).sum())
    # Atomic sums in some experts' kernels round differently from run to run, which sways a rare draw.
    return (
        f"a replayed step drew {different} of {len(tokens)} tokens wrongly" if different > len(tokens) // 16 else None
    )


def _attending_by(attention: CachedAttention) -> MaskMaker:
    return lambda reach, _: PackMask("own", attention, Forest(np.empty(0, np.int32)), reach)


def _watched_by(prefill: Prefill, masks: MaskMaker) -> MaskMaker:
    return lambda reach, request: replace(masks(reach, request), watcher=prefill)


def _rows_and_columns(lengths: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """For pieces of these lengths laid end to end: each token's piece, and its place in it."""
    return np.repeat(np.arange(len(lengths)), lengths), np.concatenate([np.arange(length) for length in lengths])

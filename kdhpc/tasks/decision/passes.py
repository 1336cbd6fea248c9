"""Runs a backbone over a batch of decisions, pass after pass, and gives the states of all slots.

For a causal model on the fast path, the first pass reads one pack and keeps its keys and values, so that later passes
cost only their slots. Other models run whole passes over padded rows. Batches are built on the host, in any thread.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from kdhpc.model.attention import Options
from kdhpc.model.kernels import Reach, masked_attention, tuning
from kdhpc.model.memory import to_device
from kdhpc.model.packed import PackedModel, States
from kdhpc.model.structure import first_tensor
from kdhpc.tasks.decision.corpus import DecisionPrompt, Prompter

Memory = dict[int, tuple[Tensor, Tensor]]  # each layer's keys and values from the first pass
Again = Callable[[Tensor], States]  # one more pass, from what is added to each slot's embedding


class Passes(Protocol):
    answers: np.ndarray  # which of the slots are answer slots, decision by decision

    def first(self, packed: PackedModel, layers: Sequence[int], more: bool) -> tuple[States, Again]: ...


class PackedPasses:
    """For a causal model. The first pass reads a pack, and later ones only the slots, against its keys and values."""

    def __init__(self, packed: PackedModel, prompts: Sequence[DecisionPrompt], think: np.ndarray) -> None:
        pack = packed.pack([prompt.tree(think) for prompt in prompts])
        read = [nodes[: len(prompt.tokens)] for nodes, prompt in zip(pack.nodes_of, prompts, strict=True)]
        slots = [nodes[len(before) :] for nodes, before in zip(pack.nodes_of, read, strict=True)]
        self._pack = replace(pack, predictors=np.concatenate(slots))
        # Equal prompts are merged in the pack. Later passes give each decision slots of its own.
        numbers = np.split(np.arange(len(self._pack.predictors)), np.cumsum([len(own) for own in slots])[:-1])
        self.answers = np.concatenate([own[len(think) :] for own in numbers])
        new = [len(pack) + own for own in numbers]
        depth = np.concatenate([pack.depth, pack.depth[self._pack.predictors]])
        self._later = SlotAttention(new, list(map(np.append, read, new)), depth, len(pack))
        self._first = None
        if pack.depth.max() < tuning(packed.mesh.device).short_path and not packed.layers.routers:
            owners = np.empty(len(pack), np.int64)
            for number, nodes in enumerate(pack.nodes_of):
                owners[nodes] = number
            own = [nodes[owners[nodes] == number] for number, nodes in enumerate(pack.nodes_of)]
            self._first = SlotAttention(own, pack.nodes_of, pack.depth, 0)

    def first(self, packed: PackedModel, layers: Sequence[int], more: bool) -> tuple[States, Again]:
        device, embed, earlier = packed.mesh.device, packed.model.get_input_embeddings(), Memory()
        tokens, positions = to_device(np.stack([self._pack.tokens, self._pack.depth]), device).long()
        slots, later = to_device(self._pack.predictors, device), self._later.to(device)
        if self._first is None:
            states = packed(self._pack, layers, keys_and_values=earlier if more else None)
            embedded = embed(tokens[slots]) if more else None  # once: each look-up has a gradient of the table's size
        else:
            attend = partial(_attend_and_keep, self._first.to(device), earlier)
            whole = packed.from_embeddings(inputs := embed(tokens), positions, attend, layers)
            embedded = inputs[slots]
            states = replace(whole, last=whole.last[slots], layers={at: whole.layers[at][slots] for at in layers})

        def again(added: Tensor) -> States:
            assert embedded is not None
            attend = partial(_attend_after, later, earlier)
            return packed.from_embeddings(embedded + added, positions[slots], attend, layers)

        return states, again


def _attend_and_keep(
    attention: "SlotAttention", memory: Memory, layer: int, query: Tensor, key: Tensor, value: Tensor, options: Options
) -> Tensor:
    memory.setdefault(layer, (key, value))  # a checkpointed layer comes here again
    return attention(query, key, value, options)


def _attend_after(
    attention: "SlotAttention", memory: Memory, layer: int, query: Tensor, key: Tensor, value: Tensor, options: Options
) -> Tensor:
    keys, values = memory[layer]
    return attention(query, torch.cat([keys, key], 1), torch.cat([values, value], 1), options)


class PaddedPasses:
    """Whole passes of the stock model over rows that are padded on the right.

    A masked model has a row for each decision, with mask tokens for slots. A causal model that cannot take packs has
    a row for each answer slot.
    """

    def __init__(
        self, packed: PackedModel, prompts: Sequence[DecisionPrompt], think: np.ndarray, prompter: Prompter
    ) -> None:
        rows: list[list[np.ndarray]] = []
        places: list[tuple[np.ndarray, np.ndarray]] = []  # of each row's think slots and answer slots
        for prompt in prompts:
            thinking, after = len(prompt.tokens) + np.arange(len(think)), len(prompt.tokens) + len(think)
            if packed.sizes.masked:
                asked = np.stack([prompt.slots, np.full_like(prompt.slots, prompter.tokenizer.mask_token_id)], 1)
                rows.append([prompt.tokens, think, asked.ravel(), prompter.closing])
                places.append((thinking, after + np.arange(1, asked.size, 2)))
            else:
                rows += [[prompt.tokens, think, slot] for slot in prompt.slots[:, None]]
                places += [(thinking, np.array([after]))] * len(prompt.slots)
        self._tokens, self._real = padded([np.concatenate(row).astype(np.int64) for row in rows])
        starts = np.arange(len(rows)) * self._tokens.shape[1]
        self._slots = np.concatenate([start + np.append(*own) for start, own in zip(starts, places, strict=True)])
        self.answers = np.flatnonzero(np.concatenate([np.arange(len(t) + len(a)) >= len(t) for t, a in places]))

    def first(self, packed: PackedModel, layers: Sequence[int], more: bool) -> tuple[States, Again]:
        tokens, real, slots = (to_device(a, packed.mesh.device) for a in (self._tokens, self._real, self._slots))
        others: dict[str, Any] = {"attention_mask": real.long()} if packed.sizes.masked else {"use_cache": False}

        def run(added: Tensor | None) -> States:
            seen: dict[int, Tensor] = {}

            def add(_: Any, __: Any, embedded: Tensor) -> Tensor:
                return (
                    embedded if added is None else embedded.flatten(0, 1).index_add(0, slots, added).view_as(embedded)
                )

            def keep(layer: int) -> Callable[..., None]:
                return lambda _, inputs, output: seen.update({layer: first_tensor(inputs if layer < 0 else output)})

            with ExitStack() as hooks, packed.plain() as model:
                hooks.enter_context(model.get_input_embeddings().register_forward_hook(add))
                for layer in layers:
                    hooks.enter_context(packed.layers.modules[max(layer, 0)].register_forward_hook(keep(layer)))
                last = packed.layers.decoder(input_ids=tokens, **others)[0]
            states = {layer: states.flatten(0, 1)[slots] for layer, states in seen.items()}
            return States(last.flatten(0, 1)[slots], states, last.new_zeros(()))

        return run(None), run


class SlotAttention:
    """Attention for a few queries of each decision, such as its slots, in a few padded calls for all decisions.

    Nodes are numbered with the `earlier` ones first, whose keys and values are given, and then the new ones. Within a
    decision, a node sees itself and those of less depth: the prompt and the think slots form a chain, and the answer
    slots are its leaves.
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
        dtype = tuning(query.device).small_product_dtype(query.dtype)

        def grouped(states: Tensor, nodes: Tensor, shapes: list[tuple[int, ...]]) -> list[Tensor]:
            # The gradients of a prefix that many decisions share must add up in float32.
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


class _Group(NamedTuple):
    """Decisions of about one size, as [decisions, places] of nodes."""

    queries: np.ndarray
    real_queries: np.ndarray
    keys: np.ndarray
    real_keys: np.ndarray


def padded(rows: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The rows in one matrix, each filled up with its last value, and which places are their own."""
    lengths = np.array([len(row) for row in rows])
    places = np.arange(lengths.max())
    starts = np.cumsum(lengths) - lengths
    return np.concatenate(rows)[starts[:, None] + np.minimum(places, lengths[:, None] - 1)], places < lengths[:, None]


class Size(NamedTuple):
    """Of one decision in one pass."""

    length: int
    rows: int = 1  # of that length
    extra: int = 0  # other memory, in tokens


def split_by_length(
    sizes: Sequence[Size], budget: int, padded: bool, call_tokens: int, border: int | None = None
) -> list[tuple[list[int], int]]:
    """Each batch's members and tokens, longest first. Only a decision that is alone may exceed `budget`.

    No `padded` batch has lengths on both sides of `border`, or padding that costs more than another batch, which
    costs as much as `call_tokens`.
    """
    members: list[list[int]] = []
    tokens: list[int] = []
    longest = 0
    for done, number in enumerate(sorted(range(len(sizes)), key=lambda number: -sizes[number].length)):
        length, rows, extra = sizes[number]
        wasteful = 8 * length < 7 * longest and (longest - length) * (len(sizes) - done) > call_tokens
        apart = padded and (wasteful or length <= (border or 0) < longest)
        if not members or apart or tokens[-1] + rows * (longest if padded else length) + extra > budget:
            members.append([])
            tokens.append(0)
            longest = length
        members[-1].append(number)
        tokens[-1] += rows * (longest if padded else length) + extra
    return list(zip(members, tokens, strict=True))

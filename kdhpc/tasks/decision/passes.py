"""Two ways to run a backbone over some decisions, pass after pass. Each gives the states of all slots.

They are built on the host, in any thread.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from kdhpc.model.attention import Options
from kdhpc.model.memory import to_device
from kdhpc.model.packed import PackedModel, States
from kdhpc.model.structure import first_tensor
from kdhpc.tasks.decision.prompts import Prompt, Prompter
from kdhpc.tasks.decision.slot_attention import SlotAttention, padded

SHORT = 256  # tokens; below this, a CPU spends more on a pack's call for each branch than on padding

Memory = dict[int, tuple[Tensor, Tensor]]  # each layer's keys and values from the first pass
Again = Callable[[Tensor], States]  # one more pass, from what is added to each slot's embedding


class Passes(Protocol):
    answers: np.ndarray  # which of the slots are answer slots, decision by decision

    def first(self, packed: PackedModel, layers: Sequence[int], more: bool) -> tuple[States, Again]: ...


class PackedPasses:
    """For a causal model. The first pass reads a pack, and later ones only the slots, against its keys and values."""

    def __init__(self, packed: PackedModel, prompts: Sequence[Prompt], think: np.ndarray) -> None:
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
        if packed.ranks.device.type == "cpu" and pack.depth.max() < SHORT and not packed.layers.routers:
            owners = np.empty(len(pack), np.int64)
            for number, nodes in enumerate(pack.nodes_of):
                owners[nodes] = number
            own = [nodes[owners[nodes] == number] for number, nodes in enumerate(pack.nodes_of)]
            self._first = SlotAttention(own, pack.nodes_of, pack.depth, 0)

    def first(self, packed: PackedModel, layers: Sequence[int], more: bool) -> tuple[States, Again]:
        device, embed, earlier = packed.ranks.device, packed.model.get_input_embeddings(), Memory()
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
    attention: SlotAttention, memory: Memory, layer: int, query: Tensor, key: Tensor, value: Tensor, options: Options
) -> Tensor:
    memory.setdefault(layer, (key, value))  # a checkpointed layer comes here again
    return attention(query, key, value, options)


def _attend_after(
    attention: SlotAttention, memory: Memory, layer: int, query: Tensor, key: Tensor, value: Tensor, options: Options
) -> Tensor:
    keys, values = memory[layer]
    return attention(query, torch.cat([keys, key], 1), torch.cat([values, value], 1), options)


class PaddedPasses:
    """Whole passes of the stock model over rows that are padded on the right.

    A masked model has a row for each decision, with mask tokens for slots. A causal model that cannot take packs has
    a row for each answer slot.
    """

    def __init__(self, packed: PackedModel, prompts: Sequence[Prompt], think: np.ndarray, prompter: Prompter) -> None:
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
        tokens, real, slots = (to_device(a, packed.ranks.device) for a in (self._tokens, self._real, self._slots))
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

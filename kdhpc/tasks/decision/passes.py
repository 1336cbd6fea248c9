"""Two ways to run a backbone over some decisions, pass after pass. Each gives the states of all slots.

They are built on the host, in any thread.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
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
        self._attention = SlotAttention(new, list(map(np.append, read, new)), depth, len(pack))

    def first(self, packed: PackedModel, layers: Sequence[int], more: bool) -> tuple[States, Again]:
        pack, earlier = self._pack, dict[int, tuple[Tensor, Tensor]]()
        states = packed(pack, layers, keys_and_values=earlier if more else None)
        tokens, positions = to_device(
            np.stack([pack.tokens, pack.depth])[:, pack.predictors], states.last.device
        ).long()
        attention = self._attention.to(tokens.device)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
            keys, values = earlier[layer]
            return attention(query, torch.cat([keys, key], 1), torch.cat([values, value], 1), options)

        def again(added: Tensor) -> States:
            return packed.from_embeddings(
                packed.model.get_input_embeddings()(tokens) + added, positions, attend, layers
            )

        return states, again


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

"""Decoding with a model's own attention and cache, for those off the fast path, such as the recurrent ones."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from transformers.generation.utils import ALL_CACHE_NAMES

from kdhpc.tasks.on_policy.episode import Episode
from kdhpc.tasks.on_policy.sampling.decoder import Decoder, Full, Policy
from kdhpc.tasks.on_policy.sampling.draw import key_of_next

HEADROOM = 256  # tokens that a batch can grow by for certain


class StockDecoder(Decoder):
    """Such a cache can neither drop a row nor skip padding, so the batch is read anew whenever results come in."""

    def __init__(self, policy: Policy, waiting: Sequence[Episode]) -> None:
        self._policy, sizes = policy, policy.packed.sizes
        token_bytes = (2 * sizes.layers * sizes.hidden + sizes.inference_bytes // 2) * policy.model.dtype.itemsize
        self._most_tokens = policy.room // token_bytes
        self._takes = inspect.signature(policy.model.forward).parameters
        self._cache_name = next(name for name in ALL_CACHE_NAMES if name in self._takes)
        # Padding would show in a model that takes no positions, or whose frequencies follow the longest row.
        pads = "position_ids" in self._takes and policy.packed.method.rope_switch is None
        fitting = sum(count * (len(last) + HEADROOM) <= self._most_tokens for count, last in enumerate(waiting, 1))
        self.episodes = list(waiting[: max(1, fitting) if pads else 1])
        self._seen: dict[Episode, int] = {}  # in the order of the rows
        self._cache: Any = None
        self._real = torch.empty(0)  # [rows, tokens]: 0 for padding

    def next_tokens(self, episodes: Sequence[Episode]) -> list[int]:
        policy, longest = self._policy, max(map(len, episodes))
        device, switch = policy.packed.ranks.device, policy.packed.method.rope_switch
        if len(episodes) > 1 and len(episodes) * longest > self._most_tokens:
            raise Full
        if all(self._seen.get(episode) == len(episode) - 1 for episode in episodes) and longest - 1 != switch:
            tokens = torch.tensor([episode.tokens[-1:] for episode in self._seen], device=device)
            self._real = F.pad(self._real, (0, 1), value=1)
            # A row that sat this step out is of no more use.
            self._seen = dict.fromkeys(self._seen, -1) | {episode: len(episode) for episode in episodes}
        else:
            tokens = torch.tensor([[-1] * (longest - len(each)) + each.tokens for each in episodes], device=device)
            self._cache, self._real = None, (tokens >= 0).long()
            self._seen = {episode: len(episode) for episode in episodes}
        inputs = {"input_ids": tokens.clamp(min=0), "use_cache": True, self._cache_name: self._cache}
        if "position_ids" in self._takes:
            positions = (self._real.cumsum(1) - 1).clamp(min=0, max=longest - 1)[:, -tokens.shape[1] :]
            inputs |= {"attention_mask": self._real, "position_ids": positions}
        output = policy.model(**inputs, **({"logits_to_keep": 1} if "logits_to_keep" in self._takes else {}))
        self._cache = output[self._cache_name]
        keys = torch.tensor([key_of_next(episode) for episode in self._seen], device=device)
        chosen = dict(zip(self._seen, policy.choose(output.logits[:, -1], keys).tolist(), strict=True))
        return [chosen[episode] for episode in episodes]

"""A model's current weights made ready for a roll-out, however the ranks hold them."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from kdhpc.model.packed import PackedModel
from kdhpc.model.ranks import import_deepspeed
from kdhpc.model.structure import is_partitioned
from kdhpc.tasks.on_policy.sampling.decoder import Decoder, Policy
from kdhpc.tasks.on_policy.sampling.replay import capture
from kdhpc.tasks.on_policy.sampling.shared import SharedDecoder
from kdhpc.tasks.on_policy.sampling.stock import StockDecoder

GATHERED_SHARE = 0.7  # of the room: the most that a ZeRO-3 model's whole weights may take


def decoder_for(packed: PackedModel, max_tokens: int) -> type[Decoder]:
    method = packed.method
    same_rope = method.rope_switch is None or max_tokens <= method.rope_switch
    spares_head = "logits_to_keep" in inspect.signature(packed.model.forward).parameters
    return SharedDecoder if method.shares_prefixes and same_rope and spares_head else StockDecoder


@contextmanager
def acting(packed: PackedModel, vocabulary: int, temperature: float, room: int) -> Iterator[Policy]:
    """All ranks enter together, with the same `room`, inside the engine's forward pass if the model has one."""
    model, replays = packed.model, capture if packed.ranks.device.type == "cuda" else None
    if not is_partitioned(model):
        yield Policy(packed, model, vocabulary, temperature, room, replays)
        return
    whole = sum(weight.ds_numel * weight.element_size() for weight in model.parameters())
    if whole > room * GATHERED_SHARE:
        with _in_lockstep(packed):
            yield Policy(packed, model, vocabulary, temperature, room, lockstep=True)
        return
    gathered = import_deepspeed().zero.GatheredParameters
    with ExitStack() as stack:
        for weight in model.parameters():  # one by one, since a joint gather needs a second copy of all
            stack.enter_context(gathered(weight))
        yield Policy(packed, _without_hooks(model), vocabulary, temperature, room - whole, replays)


@contextmanager
def _in_lockstep(packed: PackedModel) -> Iterator[None]:
    """Each forward pass is a collective. A rank whose episodes have ended makes idle ones until all have."""
    ranks = packed.ranks

    def announce(*_: Any) -> None:
        ranks.any(True)

    with packed.model.register_forward_pre_hook(announce, prepend=True):
        yield
    while ranks.any(False):
        packed.model(input_ids=torch.zeros(1, 2, dtype=torch.long, device=ranks.device), use_cache=False)


def _without_hooks(module: nn.Module) -> nn.Module:
    """A twin with the same weights, whose forward pass ZeRO-3 does not see."""
    twin = object.__new__(type(module))
    no_hooks = {name: empty for name, empty in vars(nn.Module()).items() if "hook" in name}
    children = {name: None if child is None else _without_hooks(child) for name, child in module._modules.items()}
    vars(twin).update(vars(module) | no_hooks, _parameters=dict(module._parameters.items()), _modules=children)
    return twin

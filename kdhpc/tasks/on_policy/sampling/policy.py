"""A model's current weights made ready for a roll-out, however the ranks hold them."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from kdhpc.model.packed import PackedModel
from kdhpc.model.ranks import Ranks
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
    if whole <= room * GATHERED_SHARE:
        copies = {id(weight): _gathered(weight, packed.ranks) for weight in model.parameters()}
        yield Policy(packed, _twin(model, copies), vocabulary, temperature, room - whole, replays)
        return
    with _in_lockstep(packed):
        yield Policy(packed, model, vocabulary, temperature, room, lockstep=True)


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


def _gathered(weight: Any, ranks: Ranks) -> nn.Parameter:
    """A copy. DeepSpeed's own gathering fails on the weights that its engine has begun to fetch ahead."""
    own = weight.ds_tensor.to(ranks.device)
    whole = own.new_empty(ranks.size, len(own))
    dist.all_gather(list(whole), own)
    return nn.Parameter(whole.flatten()[: weight.ds_numel].view(weight.ds_shape), requires_grad=False)


def _twin(module: nn.Module, copies: dict[int, nn.Parameter]) -> nn.Module:
    """The same module on copies of its weights and without hooks, so that ZeRO-3 does not see its forward pass."""
    twin = object.__new__(type(module))
    no_hooks = {name: empty for name, empty in vars(nn.Module()).items() if "hook" in name}
    weights = {name: copies.get(id(weight)) for name, weight in module._parameters.items()}
    children = {name: None if child is None else _twin(child, copies) for name, child in module._modules.items()}
    vars(twin).update(vars(module) | no_hooks, _parameters=weights, _modules=children)
    return twin

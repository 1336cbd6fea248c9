"""The start-up check: a model gets the fastest method that reproduces its plain forward pass."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from kdhpc.errors import KdhpcError
from kdhpc.model.attention import IMPLEMENTATION
from kdhpc.model.features import Call, Watcher, recurrence, rope_switches
from kdhpc.model.head import Head
from kdhpc.model.kernels.runs import CUDNN_BLOCK
from kdhpc.model.kernels.trial import kernel_fault
from kdhpc.model.method import Method
from kdhpc.model.sample import LENGTH, Sample
from kdhpc.model.sizes import EXPERT_TOKENS
from kdhpc.model.structure import text_config
from kdhpc.progress import say

if TYPE_CHECKING:
    from kdhpc.model.packed import PackedModel

GPU_KERNELS = {"runs": "cuDNN attention", "flex": "FlexAttention"}


def find_method(packed: "PackedModel", on_gpu: bool) -> Method:
    config = text_config(packed.model)
    if getattr(config, "attn_logit_softcapping", None):
        config._attn_implementation = "eager"  # the default one would leave the soft-capping out
    if packed.sizes.masked:  # its tokens see each other both ways, so there is nothing to share
        return Method(Head(torch.empty(0)), config._attn_implementation, shares_prefixes=False)
    sample, watcher = Sample(packed), Watcher()
    method = _right_method(packed, sample, watcher)
    if method.attention != IMPLEMENTATION:
        return method
    if _is_trained(packed.model) and any(getattr(config, key, 0) for key in ("attention_dropout", "attn_pdrop")):
        _tell(packed, "trains without fused attention: its config asks for attention dropout")
    return _faster(packed, sample, method, watcher.calls, on_gpu)


def _right_method(packed: "PackedModel", sample: Sample, watcher: Watcher) -> Method:
    """What may be merged, tried with the kernel that can do everything."""
    model, switches = packed.model, rope_switches(packed.model)
    unmergeable = recurrence(model) or ("its rotary frequencies depend on the length" if len(switches) > 1 else None)
    method = Method(sample.head, shares_prefixes=not unmergeable, rope_switch=min(switches, default=None))
    if model._can_set_attn_implementation():
        fault = sample.fault(method, watcher)
    else:
        fault = "it does not use the attention interface of transformers"
    unsupported = next(iter(watcher.unsupported), None if watcher.calls else fault or "it has no attention layer")
    unmergeable = unmergeable or next(iter(watcher.unmergeable), fault)
    if unmergeable and method.shares_prefixes and not unsupported:
        method = replace(method, shares_prefixes=False)
        fault = sample.fault(method)
    if reason := unsupported or fault:
        method = replace(method, shares_prefixes=False, attention=text_config(model)._attn_implementation)
        if fault := sample.fault(method):
            raise KdhpcError(f"{type(model).__name__} is not supported: {fault}.")
        _tell(packed, f"runs one path at a time, with its own attention: {reason}")
    elif unmergeable:
        _tell(packed, f"runs one path at a time: {unmergeable}")
    return method


def _faster(packed: "PackedModel", sample: Sample, method: Method, calls: list[Call], on_gpu: bool) -> Method:
    """`method` with each speed-up that leaves its numbers alone."""
    kernels = [] if any(call.softcap for call in calls) else ["runs"]
    if on_gpu:
        kernels = [kernel for kernel in (*kernels, "flex") if _kernel_works(packed, kernel, calls)]
    fused = replace(method, kernels=tuple(kernels), block=CUDNN_BLOCK if on_gpu else 1)
    in_pieces = LENGTH // 2 if packed.sizes.experts else None  # small enough to cut the sample
    for candidate in replace(fused, skips_unread=method.shares_prefixes, mlp_tokens=in_pieces), fused:
        if not (fault := sample.fault(candidate)):
            method = replace(candidate, mlp_tokens=candidate.mlp_tokens and EXPERT_TOKENS)
            break
    else:
        _tell(packed, f"does without fused attention: {fault}")

    if on_gpu and method.shares_prefixes and method.kernels:
        if not (fault := sample.fault(replace(method, compiled=True))):
            return replace(method, compiled=True)
        _tell(packed, f"runs without compiled layers: {fault}")
    return method


def _kernel_works(packed: "PackedModel", kernel: str, calls: list[Call]) -> bool:
    faults = packed.ranks.gather(kernel_fault(kernel, calls, packed.ranks.device, _is_trained(packed.model)))
    if fault := next(filter(None, faults), None):
        _tell(packed, f"does without {GPU_KERNELS[kernel]}: {fault}")
    return not fault


def _is_trained(model: Any) -> bool:
    return any(weight.requires_grad for weight in model.parameters())


def _tell(packed: "PackedModel", line: str) -> None:
    if packed.ranks.is_first:
        say(f"{type(packed.model).__name__} {line}.")

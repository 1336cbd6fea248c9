"""Tries a fused kernel against reference attention, on random tensors in a model's shapes.

The plain forward pass on a small sample: what packs are compared with, and what the head is measured on.

The start-up check: a model gets the fastest method that reproduces its plain forward pass.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from kdhpc.data.packing import CONTEXT, PROSE, Tree, make_pack
from kdhpc.devices import fast_paths
from kdhpc.errors import KdhpcError
from kdhpc.model import kernels
from kdhpc.model.attention import (
    IMPLEMENTATION,
    Call,
    MaskMaker,
    Method,
    PackMask,
    Watcher,
    attend,
    make_mask,
    recurrence,
    rope_switches,
)
from kdhpc.model.compiling import compiler_is_on, first_line, relative_error
from kdhpc.model.head import Head
from kdhpc.model.kernels import CUDNN_BLOCK, Forest, Reach, has_cudnn_attention
from kdhpc.model.memory import is_out_of_memory
from kdhpc.model.sizes import EXPERT_TOKENS
from kdhpc.model.structure import decoder, text_config
from kdhpc.patches.transformers import using_attention
from kdhpc.progress import fall_back

BLOCK_DEPTHS = (0, 1, 1, 2, 2, 0)  # a branch, a branch of that branch, and another root


def kernel_fault(kernel: str, calls: Sequence[Call], device: torch.device, backward: bool) -> str | None:
    """Why this GPU, driver or library version cannot run `kernel` for these calls, if it cannot."""
    forest = Forest(np.add.outer(np.array(BLOCK_DEPTHS) * CUDNN_BLOCK, np.arange(CUDNN_BLOCK)).ravel().astype(np.int32))
    shortened = (Reach(call.reach.window and 300, call.reach.chunk and 300) for call in calls)
    trials = {
        replace(call, reach=Reach() if kernel == "runs" else reach): None
        for call, reach in zip(calls, shortened, strict=True)
    }
    for call in trials:
        expected = _results("chunks", call, forest, device, torch.float32, backward)
        try:
            actual = _results(kernel, call, forest, device, call.dtype, backward)
        except Exception as error:  # the libraries raise many kinds for a shape or a GPU that they do not serve
            return f"a trial raised {first_line(error)}"
        if kernel == "flex" and kernels.faults:
            return kernels.faults[0]
        for error_size in map(relative_error, actual, expected):
            if not error_size <= max(5 * torch.finfo(call.dtype).eps, 5e-3):
                return f"a trial gave wrong numbers, off by {error_size:.1e}"
    return None


def _results(
    kernel: str, call: Call, forest: Forest, device: torch.device, dtype: torch.dtype, backward: bool
) -> list[Tensor]:
    """The output, then the gradients of the query, key, value and sinks."""
    generator, nodes = torch.Generator().manual_seed(0), len(forest.depth)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(call.dtype).to(device, dtype).requires_grad_(backward)

    shapes = (call.heads, call.size), (call.key_heads, call.size), (call.key_heads, call.value_size)
    inputs = [random(1, nodes, *shape) for shape in shapes] + ([random(call.heads)] if call.sinks else [])
    mask = make_mask(kernel, forest, call.reach, device)
    with torch.set_grad_enabled(backward):
        query, key, value = (states.transpose(1, 2) for states in inputs[:3])
        sinks = inputs[3] if call.sinks else None
        output, _ = attend(None, query, key, value, mask, 1.25 * call.size**-0.5, 0.0, call.softcap, sinks)
        gradients = torch.autograd.grad(output, inputs, random(*output.shape).detach()) if backward else ()
    return [output.detach(), *gradients]


if TYPE_CHECKING:
    from kdhpc.model.packed import PackedModel

LENGTH = 16  # of the sample's paths


def branching_trees(length: int, vocabulary: int) -> list[Tree]:
    """Four random paths, supervised in their second halves. Two of them branch off the first."""
    paths = np.random.default_rng(0).integers(vocabulary // 2, size=(4, length), dtype=np.int32)
    paths[1, : length // 2], paths[2, : length // 4] = paths[0, : length // 2], paths[0, : length // 4]
    kinds = np.where(np.arange(length) < length // 2 + 1, CONTEXT, PROSE).astype(np.uint8)
    return [Tree(path, kinds, np.arange(length, dtype=np.int32)) for path in paths]


class Sample:
    """A small branching forest, and what the plain forward pass makes of each of its paths."""

    def __init__(self, packed: "PackedModel") -> None:
        self._packed = packed
        length = min(LENGTH, packed.sizes.context or LENGTH)
        self._trees = branching_trees(length, packed.sizes.vocabulary)
        paths = np.stack([tree.tokens for tree in self._trees])
        last, self.head = _plain_pass(packed.model, torch.as_tensor(paths, device=packed.mesh.device).long())
        self._expected, jittered = last[:, length // 2 : -1].flatten(0, 1).chunk(2)
        self.tolerance = 4 * typical_error(jittered, self._expected) + 4 * torch.finfo(last.dtype).eps + 1e-5

    def fault(self, method: Method, watcher: Callable[[MaskMaker], MaskMaker] = lambda maker: maker) -> str | None:
        """What is wrong with this method on any rank, if anything."""
        return self._packed.mesh.first_fault(self._own_fault(method, watcher))

    def _own_fault(self, method: Method, watcher: Callable[[MaskMaker], MaskMaker]) -> str | None:
        pack = make_pack(self._trees, method.block if "runs" in method.kernels else 1, method.multiple, method.group)
        try:
            actual = self._packed.compute(method, pack, (), pack.predictors, watcher).last
        except Exception as error:
            if is_out_of_memory(error):
                raise
            if "PackMask" in str(error):
                return "its layers work on the attention mask themselves"
            return f"a trial raised {first_line(error)}"
        error_size = typical_error(actual, self._expected)
        if error_size <= self.tolerance:
            return None
        return f"a trial differs from its plain forward pass by {error_size:.1e}"


def typical_error(actual: Tensor, expected: Tensor) -> float:
    """Not the worst row's: rounding can send a token to another expert."""
    errors = (actual.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1).clamp(min=1e-9)
    return errors.quantile(0.75).item()


def _plain_pass(model: Any, paths: Tensor) -> tuple[Tensor, Head]:
    """Last states of `paths`, then of the same with embeddings jittered by rounding; and the head's transform.

    The jitter shows how far this model amplifies rounding. The transform shows on a ramp put in place of the head's
    output.
    """
    name, head, seen = type(model).__name__, model.get_output_embeddings(), {}
    if type(head).forward is not torch.nn.Linear.forward:
        raise KdhpcError(f"{name} is not supported with a {type(head).__name__} as its head: it must be plain linear.")
    ramp = torch.linspace(-60, 60, head.out_features, device=paths.device)
    ramp[:2] = ramp.new_tensor([2.0**-10, 2.0**40])

    def jitter(_: Any, __: Any, embedded: Tensor) -> Tensor:
        noise = torch.randn(embedded.shape, generator=torch.Generator().manual_seed(0)).to(embedded.device)
        noise[: len(paths)] = 0
        return (embedded * (1 + noise * torch.finfo(embedded.dtype).eps)).to(embedded.dtype)

    def put_ramp(_: Any, inputs: tuple, __: Any) -> Tensor:
        seen["input"] = inputs[0]
        return ramp.clone()[None, None]

    hooks: list[tuple[Any, Callable[..., Any]]] = [(model.get_input_embeddings(), jitter), (head, put_ramp)]
    hooks.append((decoder(model), lambda _, __, output: seen.update(last=output[0])))
    handles = [module.register_forward_hook(hook) for module, hook in hooks]
    try:
        with using_attention(text_config(model), "eager"):
            logits = model(input_ids=paths.repeat(2, 1), use_cache=False).logits.flatten().float()
    finally:
        for handle in handles:
            handle.remove()

    if not seen["last"].isfinite().all():
        raise KdhpcError(
            f"{name} gives values that are not finite in {seen['last'].dtype}. Check its weights and dtype."
        )
    return seen["last"], _measured_head(name, head, seen["last"].float(), seen["input"].float(), ramp, logits)


def _measured_head(name: str, module: Any, last: Tensor, taken: Tensor, ramp: Tensor, logits: Tensor) -> Head:
    """From what the head module was given in place of `last`, and the logits that the model made of `ramp`."""
    scale, top = float(f"{logits[0] / ramp[0]:.7g}"), logits[1].item()
    after = Head(ramp.new_empty(0), None, scale, top if top < scale * 2.0**39 else None)
    if taken.shape == last.shape and logits.shape == ramp.shape and logits.allclose(after.transform(ramp), 1e-4, 1e-4):
        before = ((taken.double() * last).sum() / last.double().square().sum()).item()
        if torch.equal(taken, last):
            return after
        if module.bias is None and taken.allclose(last * before, 2**-7, 1e-6):
            return replace(after, scale=scale * before)
    raise KdhpcError(f"{name} is not supported: its logits are more than a scaled, soft-capped linear layer.")


if TYPE_CHECKING:
    from kdhpc.model.packed import PackedModel

GPU_KERNELS = {"runs": "cuDNN attention", "flex": "FlexAttention"}
# Of the four paths that layers are compiled on. Inductor tunes its code to the first sizes that it meets.
TRIAL_LENGTH = {"cuda": 2048, "cpu": 24}


def find_method(packed: "PackedModel", on_gpu: bool, compile_layers: bool = True) -> Method:
    config = text_config(packed.model)
    if getattr(config, "attn_logit_softcapping", None):
        config._attn_implementation = "eager"  # the default one would leave the soft-capping out
    if packed.sizes.masked:  # its tokens see each other both ways, so there is nothing to share
        return Method(Head(torch.empty(0)), config._attn_implementation, shares_prefixes=False)
    sample, watcher = Sample(packed), Watcher()
    method = replace(_right_method(packed, sample, watcher), tolerance=sample.tolerance)
    if method.attention != IMPLEMENTATION:
        return method
    if packed.is_trained and any(getattr(config, key, 0) for key in ("attention_dropout", "attn_pdrop")):
        _tell(packed, "trains without fused attention: its config asks for attention dropout")
    return _faster(packed, sample, method, watcher.calls, on_gpu, compile_layers)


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


def _faster(
    packed: "PackedModel", sample: Sample, method: Method, calls: list[Call], on_gpu: bool, compile_layers: bool
) -> Method:
    """`method` with each speed-up that is allowed and leaves its numbers alone."""
    allowed = fast_paths(on_gpu)
    has_runs = not any(call.softcap for call in calls)
    if packed.mesh.device.type == "cuda" and packed.mesh.any(not has_cudnn_attention(packed.mesh.device)):
        has_runs = False
    if on_gpu:
        has_runs = has_runs and "cudnn" in allowed and _kernel_works(packed, "runs", calls)
    fused = replace(method, kernels=("runs",) if has_runs else (), block=CUDNN_BLOCK if on_gpu else 1)
    in_pieces = LENGTH // 2 if packed.sizes.experts else None  # small enough to cut the sample
    for candidate in replace(fused, skips_unread=method.shares_prefixes, mlp_tokens=in_pieces), fused:
        if not (fault := sample.fault(candidate)):
            method = replace(candidate, mlp_tokens=candidate.mlp_tokens and EXPERT_TOKENS)
            break
    else:
        _tell(packed, f"does without fused attention: {fault}")
        return method

    if "compile" not in allowed:
        return method
    if packed.mesh.any(not compiler_is_on()):
        _tell(packed, "runs uncompiled, and without FlexAttention: torch.compile is turned off in this environment")
        return method
    with_flex = replace(method, kernels=(*method.kernels, "flex")) if "flex" in allowed else method
    if (
        compile_layers
        and method.shares_prefixes
        and with_flex.kernels
        and (fastest := _compiled(packed, with_flex, calls))
    ):
        return fastest
    return with_flex if "flex" in allowed and _kernel_works(packed, "flex", calls) else method


def _compiled(packed: "PackedModel", method: Method, calls: list[Call]) -> Method | None:
    """Compiles every graph that packs will need, and has each layer compared with its uncompiled self."""
    method, (first, *others) = replace(method, compiled=True), method.kernels
    windows = any(call.reach != Reach() for call in calls)
    if fault := _layers_fault(packed, method, first, windows and not others):
        _tell(packed, f"runs uncompiled: {fault}")
        return None
    if others and (fault := _layers_fault(packed, method, "flex", windows)):
        _tell(packed, f"does without FlexAttention: {fault}")
        return replace(method, kernels=(first,))
    return method


def _layers_fault(packed: "PackedModel", method: Method, kernel: str, windows: bool) -> str | None:
    """With this kernel in every layer and, for `windows`, once more with each layer's own window."""
    device = packed.mesh.device
    length = min(TRIAL_LENGTH[device.type], packed.sizes.context or TRIAL_LENGTH[device.type])
    pack = make_pack(branching_trees(length, packed.sizes.vocabulary), method.block, method.multiple, method.group)

    def masks(windowed: bool, maker: MaskMaker) -> MaskMaker:
        def mask(reach: Reach, request: dict[str, Any]) -> PackMask:
            forest, short = maker(reach, request).forest, length // 3
            if not windowed or reach == Reach():
                return make_mask(kernel, forest, Reach(), device)
            felt = Reach(reach.window and short, reach.chunk and short)
            return make_mask("flex" if kernel == "flex" else "chunks", forest, felt, device)

        return mask

    trials: list[Any] = ["values", "gradients"] if packed.is_trained else ["values"]
    for trial, windowed in product(trials, sorted({False, windows})):
        packed.train(trial == "gradients")  # a graph is made for one mode
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            packed.compute(method, pack, (), pack.predictors, partial(masks, windowed), trial=trial)
    packed.eval()
    fault, packed.layers.compile_fault = packed.layers.compile_fault, None
    return packed.mesh.first_fault(fault)


def _kernel_works(packed: "PackedModel", kernel: str, calls: list[Call]) -> bool:
    ways = sorted({False, packed.is_trained})  # without gradients, a compiled kernel is another graph
    own = next(filter(None, (kernel_fault(kernel, calls, packed.mesh.device, backward) for backward in ways)), None)
    if fault := packed.mesh.first_fault(own):
        _tell(packed, f"does without {GPU_KERNELS[kernel]}: {fault}")
    return not fault


def _tell(packed: "PackedModel", line: str) -> None:
    fall_back(f"{type(packed.model).__name__} {line}.", quietly=not packed.mesh.is_first)

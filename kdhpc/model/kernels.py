"""The CPU's flash kernel, on the fastest products that it can be given.

Without AMX it gives bfloat16 products to MKL, which is slow at them on AMD's processors. In float32, small ones are
faster there, and large ones go to oneDNN if they may be rounded to bfloat16, as they would be anyway.

Attention run by run, on cuDNN or the CPU's flash kernel.

Each run makes one causal call on itself and one unmasked call on its ancestors. Their log-sum-exps weigh the two
results, and a sink is a third term with no value. Given the merged output and log-sum-exp, the kernels' own backward
passes yield each call's part of the gradient.

FlexAttention, for CUDA: any forest in one call, with windows, soft-capping and sinks.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from kdhpc.model.compiling import compiled, fault_of
from kdhpc.model.forest import Forest, Reach, Run, Span
from kdhpc.model.memory import to_device
from kdhpc.progress import fall_back

aten = torch.ops.aten
LEAST_FOR_ONEDNN = 256  # queries and keys


def cpu_flash(tensors: Sequence[Tensor], causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    """From query, key and value to the output, which may be wider, and the log-sum-exp."""
    return _call_cpu(aten._scaled_dot_product_flash_attention_for_cpu, tensors, 0.0, causal, scale=scale)


def cpu_flash_backward(tensors: Sequence[Tensor], lse: Tensor, causal: bool, scale: float) -> tuple[Tensor, ...]:
    return _call_cpu(aten._scaled_dot_product_flash_attention_for_cpu_backward, tensors, lse, 0.0, causal, scale=scale)


def _call_cpu(kernel: Callable[..., Any], tensors: Sequence[Tensor], *others: Any, scale: float) -> Any:
    able = torch.cpu.get_capabilities()
    if tensors[0].dtype != torch.bfloat16 or able.get("amx_bf16") or not able.get("avx512_bf16"):
        return kernel(*tensors, *others, scale=scale)
    products = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before = products.fp32_precision
    products.fp32_precision = "bf16" if min(tensor.shape[2] for tensor in tensors) >= LEAST_FOR_ONEDNN else before
    try:
        return kernel(*(tensor.float() for tensor in tensors), *others, scale=scale)
    finally:
        products.fp32_precision = before


CUDNN_BLOCK = 256  # cuDNN plans each new shape for 50 ms, so runs are padded to few shapes


def has_cudnn_attention(device: torch.device) -> bool:
    """Whether it is worth a trial: it begins with NVIDIA's Ampere."""
    return not torch.version.hip and torch.cuda.get_device_capability(device) >= (8, 0)


def encode_runs(runs: Sequence[Run]) -> Tensor:
    """The runs as a host tensor: it passes through compiled graphs without being compiled in, or awaited."""
    numbers = [(run.start, run.stop, len(run.ancestors), *sum(run.ancestors, ())) for run in runs]
    return torch.tensor([number for row in numbers for number in row], dtype=torch.int64, device="cpu")


def _decode(encoded: Tensor) -> Iterator[Run]:
    numbers = iter(encoded.tolist())
    for start in numbers:
        stop, count = islice(numbers, 2)
        yield Run(start, stop, tuple((next(numbers), next(numbers)) for _ in range(count)))


def attend_runs(query: Tensor, key: Tensor, value: Tensor, runs: Tensor, scale: float, sinks: Tensor | None) -> Tensor:
    """The output is zero at nodes that no run covers."""
    value_size = value.shape[-1]
    if value_size < key.shape[-1]:  # latent attention; the kernels want one size
        value = F.pad(value, (0, key.shape[-1] - value_size))
    output, _ = _forward(query.contiguous(), key.contiguous(), value.contiguous(), sinks, runs, scale)
    return output[..., :value_size]


def _take(states: Tensor, *spans: Span) -> Tensor:
    """[1, heads, nodes, size], with strides that do not depend on the pack's length, so that cuDNN finds its plan."""
    pieces = [states[0, start:stop] for start, stop in spans]
    return (pieces[0] if len(pieces) == 1 else torch.cat(pieces)).unsqueeze(0).transpose(1, 2)


def _call(query: Tensor, key: Tensor, value: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    if query.is_cuda:
        results = aten._scaled_dot_product_cudnn_attention(query, key, value, None, True, 0.0, causal, scale=scale)
    else:
        results = cpu_flash((query, key, value), causal, scale)
    return results[0], results[1].reshape(*query.shape[:3], 1)


def _call_backward(tensors: tuple[Tensor, ...], lse: Tensor, causal: bool, scale: float) -> tuple[Tensor, ...]:
    """`tensors` are the output's gradient, query, key, value and output."""
    if not lse.is_cuda:
        return cpu_flash_backward(tensors, lse[..., 0], causal, scale)
    unused = lse.new_zeros((), dtype=torch.int64)  # dropout's seed and offset
    lengths = tensors[1].shape[2], tensors[2].shape[2]
    return aten._scaled_dot_product_cudnn_attention_backward(
        *tensors, lse, unused, unused, None, None, None, *lengths, 0.0, causal, scale=scale
    )


def _blank(like: Tensor, runs: list[Run]) -> Tensor:
    covered = sum(run.stop - run.start for run in runs) == like.shape[1]
    return torch.empty_like(like) if covered else torch.zeros_like(like)


@torch.library.custom_op("kdhpc::attend_runs", mutates_args=())
def _forward(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, encoded: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    runs = list(_decode(encoded))
    output = _blank(query, runs)
    lse = query.new_zeros(1, query.shape[2], query.shape[1], 1, dtype=torch.float32)
    for start, stop, ancestors in runs:
        own = (start, stop)
        queries, result = _take(query, own), _take(output, own)
        near, near_lse = _call(queries, _take(key, own), _take(value, own), True, scale)
        total = near_lse if sinks is None else torch.logaddexp(near_lse, sinks.float().view(1, -1, 1, 1))
        if ancestors:
            far, far_lse = _call(queries, _take(key, *ancestors), _take(value, *ancestors), False, scale)
            total = torch.logaddexp(total, far_lse)
        if total is near_lse:
            result.copy_(near)
        else:
            torch.mul(near, (near_lse - total).exp_(), out=result)
        if ancestors:
            result.addcmul_(far, (far_lse - total).exp_())
        lse[:, :, start:stop] = total
    return output, lse


@torch.library.custom_op("kdhpc::attend_runs_backward", mutates_args=())
def _backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, lse: Tensor, encoded: Tensor, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    runs, grad = list(_decode(encoded)), grad.contiguous()
    grad_query = _blank(query, runs)
    # A shared prefix sums the gradients of all its branches, which 16 bits would round away.
    wide = torch.float32 if any(run.ancestors for run in runs) else key.dtype
    grad_key, grad_value = torch.zeros_like(key, dtype=wide), torch.zeros_like(value, dtype=wide)
    for start, stop, ancestors in runs:
        own, own_lse = (start, stop), lse[:, :, start:stop].clone(memory_format=torch.contiguous_format)
        for spans, causal in [((own,), True), (ancestors, False)] if ancestors else [((own,), True)]:
            tensors = _take(grad, own), _take(query, own), _take(key, *spans), _take(value, *spans), _take(output, own)
            of_query, of_key, of_value = _call_backward(tensors, own_lse, causal, scale)
            if causal:
                _take(grad_query, own).copy_(of_query)
            else:
                _take(grad_query, own).add_(of_query)
            lengths = [last - first for first, last in spans]
            for total, parts in (grad_key, of_key), (grad_value, of_value):
                for span, part in zip(spans, parts.split(lengths, dim=2), strict=True):
                    _take(total, span).add_(part)
    return grad_query, grad_key.to(key.dtype), grad_value.to(value.dtype)


@_forward.register_fake
def _(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return torch.empty_like(query), query.new_empty(1, query.shape[2], query.shape[1], 1, dtype=torch.float32)


@_backward.register_fake
def _(grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return torch.empty_like(query), torch.empty_like(key), torch.empty_like(value)


def _save(ctx: Any, inputs: tuple, output: tuple) -> None:
    *tensors, ctx.scale = inputs
    ctx.save_for_backward(*tensors, *output)


def _gradients(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    query, key, value, sinks, encoded, output, lse = ctx.saved_tensors
    grad_sinks = None
    if sinks is not None:
        shares = (sinks.float()[:, None] - lse[0, :, :, 0]).clamp(max=0).exp()  # [heads, nodes]
        grad_sinks = -(shares.T * (grad.float() * output).sum(-1)[0]).sum(0).to(sinks.dtype)
    return *_backward(grad, query, key, value, output, lse, encoded, ctx.scale), grad_sinks, None, None


_forward.register_autograd(_gradients, setup_context=_save)


BLOCK = 128
MOST_UNCOMPILED = 4096  # nodes
faults: list[str] = []  # once there is one, it is not tried again outside compiled layers


class NotCompiled(Exception):
    pass


def block_mask(forest: Forest, reach: Reach, device: torch.device) -> BlockMask:
    """Built from each block's extremes, never from pairs of nodes. The nodes must fill whole blocks."""
    ends = to_device(forest.ends, device)
    blocks = torch.arange(len(ends) // BLOCK, device=device)
    queries, keys = blocks[:, None], blocks[None, :]
    least_end, most_end = ends.view(-1, BLOCK).aminmax(dim=1)
    some = (keys <= queries) & (most_end > queries * BLOCK)
    every = (keys < queries) & (least_end >= (queries + 1) * BLOCK)

    def in_subtree(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query < ends[key])

    if reach == Reach():
        return _from_tables(some, every, in_subtree)

    depth, lowest = to_device(forest.depth, device), to_device(reach.lowest(forest.depth), device)
    least_depth, most_depth = depth.view(-1, BLOCK).aminmax(dim=1)
    least_lowest, most_lowest = lowest.view(-1, BLOCK).aminmax(dim=1)

    def in_reach(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query < ends[key]) & (depth[key] >= lowest[query])

    some, every = some & (most_depth >= least_lowest[:, None]), every & (least_depth >= most_lowest[:, None])
    return _from_tables(some, every, in_reach)


def _from_tables(some: Tensor, every: Tensor, rule: Callable[..., Tensor]) -> BlockMask:
    """`some` and `every` are [query blocks, key blocks]: whether some pair may see each other, and whether all do."""
    lists = []
    for table in (some & ~every, every):
        table = table[None, None].int()
        lists += [table.sum(-1, dtype=torch.int32), table.argsort(dim=-1, descending=True, stable=True).int()]
    return BlockMask.from_kv_blocks(lists[0], lists[1], lists[2], lists[3], BLOCK_SIZE=BLOCK, mask_mod=rule)


def attend_flex(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: BlockMask,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor | None:
    """None if it cannot be compiled for these inputs, which a fall-back has then told of."""
    arguments = query, key, value, mask, scale, softcap, sinks
    if torch.compiler.is_compiling() or _may_run_uncompiled(query):
        return _attend(*arguments)
    try:
        return None if faults else _compiled()(*arguments)
    except (NotCompiled, torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit) as error:
        faults.append(fault_of(error))
    fall_back(f"Attention goes without FlexAttention from here on: {faults[0]}.")
    return None


def _may_run_uncompiled(query: Tensor) -> bool:
    """It then holds all scores at once: 107 GB for 16 heads and 40,000 tokens. That serves to test it on a CPU."""
    return not query.is_cuda and query.shape[1] <= MOST_UNCOMPILED


@functools.cache
def _compiled() -> Callable[..., Tensor]:
    return compiled(_attend, fullgraph=True)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: BlockMask,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    def capped(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return torch.tanh(score / softcap) * softcap  # type: ignore[operator]

    if not (torch.compiler.is_compiling() or _may_run_uncompiled(query)):
        raise NotCompiled("torch.compile is turned off")
    states = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    settings = {"score_mod": capped if softcap else None, "block_mask": mask, "scale": scale, "enable_gqa": True}
    if sinks is None:
        return flex_attention(*states, **settings).transpose(1, 2)  # type: ignore[call-overload]
    output, extra = flex_attention(*states, **settings, return_aux=AuxRequest(lse=True))  # type: ignore[call-overload]
    kept = torch.sigmoid(extra.lse - sinks.float().view(1, -1, 1))
    return (output * kept.unsqueeze(-1)).to(output.dtype).transpose(1, 2)

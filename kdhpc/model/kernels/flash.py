"""The CPU's flash kernel, on the fastest products that it can be given.

Without AMX it gives bfloat16 products to MKL, which is slow at them on AMD's processors. In float32, small ones are
faster there, and large ones go to oneDNN if they may be rounded to bfloat16, as they would be anyway.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten
LEAST_FOR_ONEDNN = 256  # queries and keys


def forward(tensors: Sequence[Tensor], causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    """From query, key and value to the output, which may be wider, and the log-sum-exp."""
    return _call(aten._scaled_dot_product_flash_attention_for_cpu, tensors, 0.0, causal, scale=scale)


def backward(tensors: Sequence[Tensor], lse: Tensor, causal: bool, scale: float) -> tuple[Tensor, ...]:
    return _call(aten._scaled_dot_product_flash_attention_for_cpu_backward, tensors, lse, 0.0, causal, scale=scale)


def _call(kernel: Callable[..., Any], tensors: Sequence[Tensor], *others: Any, scale: float) -> Any:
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

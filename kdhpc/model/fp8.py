"""A teacher's linear layers in 8-bit floating point, with a scale for each token and each output.

Weights stay in 16 bits and are rounded as they are used. Beside a pack's products that costs little, it works under
every kind of sharding, and the exact teacher is at hand to compare with.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from kdhpc.errors import KdhpcError
from kdhpc.model.head import Head
from kdhpc.model.packed import PackedModel
from kdhpc.model.sizes import chunk_rows

LARGEST = torch.finfo(torch.float8_e4m3fn).max


def require_support(device: torch.device, dtype: str) -> None:
    if dtype != "bfloat16":
        raise KdhpcError(f"`teacher.precision: fp8` needs `teacher.dtype: bfloat16`, not {dtype}.")
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (9, 0):
        name = torch.cuda.get_device_name(device)
        raise KdhpcError(f"`teacher.precision: fp8` needs a Hopper GPU or a later one, and this is an {name}.")


def _rounded(rows: Tensor) -> tuple[Tensor, Tensor]:
    scales = rows.abs().amax(1, keepdim=True).float().clamp(min=1e-9) / LARGEST
    return (rows / scales).to(torch.float8_e4m3fn), scales


class Fp8Linear(nn.Linear):
    def forward(self, states: Tensor) -> Tensor:
        (rows, row_scales), (weight, weight_scales) = _rounded(states.flatten(0, -2)), _rounded(self.weight)
        if states.is_cuda:
            scales = row_scales, weight_scales.view(1, -1)
            output = torch._scaled_mm(rows, weight.T, *scales, out_dtype=torch.bfloat16, use_fast_accum=True)
        else:  # the same numbers, no faster
            output = (rows.float() @ weight.float().T * row_scales * weight_scales.T).to(states.dtype)
        output = output.view(*states.shape[:-1], -1)
        return output if self.bias is None else output + self.bias


def convert(packed: PackedModel) -> list[Any]:
    """Converts the decoder layers' linear modules in place, and returns them. Routers stay exact."""
    converted = [
        module
        for name, module in packed.layers.modules.named_modules()
        if type(module) is nn.Linear
        and name.rpartition(".")[2] not in ("gate", "router")
        and module.in_features % 16 == module.out_features % 16 == 0
    ]
    if not converted:
        name = type(packed.model).__name__
        raise KdhpcError(f"`teacher.precision: fp8` finds no linear layer that it could serve in this {name}.")
    for module in converted:
        module.__class__ = Fp8Linear
    return converted


@contextmanager
def switched_off(packed: PackedModel, converted: list[Any]) -> Iterator[None]:
    method, packed.method = packed.method, replace(packed.method, compiled=False)  # not worth it for one pack
    for module in converted:
        module.__class__ = nn.Linear
    try:
        yield
    finally:
        packed.method = method
        for module in converted:
            module.__class__ = Fp8Linear


def summed_kl(exact: Tensor, rounded: Tensor, head: Head) -> float:
    """From two sets of last hidden states."""
    # A quarter of a chunk, because several float32 copies of the logits are held at once.
    total, rows = 0.0, chunk_rows(len(head.weight), exact.is_cuda) // 4
    for states in zip(exact.split(rows), rounded.split(rows), strict=True):
        wanted, got = (head.logits(each).float().log_softmax(-1) for each in states)
        total += (wanted.exp() * (wanted - got)).sum().item()
    return total

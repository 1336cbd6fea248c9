"""Exponentials over a vocabulary, in base 2: on AMD's processors that is three times as fast as `exp`.

The output head: from last hidden states to the logits that the model itself would give.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from kdhpc.model.sizes import chunk_rows

LOG2_E = math.log2(math.e)


def exp(values: Tensor) -> Tensor:
    return (values * LOG2_E).exp2_()


def weights(logits: Tensor, origin: Tensor, temperature: Tensor | float) -> Tensor:
    """exp((logits - origin) / temperature), in float32."""
    return logits.to(torch.float32, copy=True).sub_(origin).mul_(LOG2_E / temperature).exp2_()


def log_mass(logits: Tensor, origin: Tensor | float, temperature: Tensor | float) -> Tensor:
    """[rows, 1]: the logarithm of each row's summed `weights`, which may be too small to hold. -inf adds nothing."""
    peaks = logits.amax(1, keepdim=True).float().nan_to_num(math.nan, math.inf, 0)
    return weights(logits, peaks, temperature).sum(1, keepdim=True).log() + (peaks - origin) / temperature


LOGITS_IN_A_CORE = 1 << 19  # so that they and their temporaries stay in a CPU's cache


@dataclass(frozen=True)
class Head:
    weight: torch.Tensor  # [vocabulary, hidden]
    bias: torch.Tensor | None = None
    scale: float = 1.0
    softcap: float | None = None

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """[rows, vocabulary], in the weight's type."""
        return self.transform(self.products(hidden))

    def products(self, hidden: torch.Tensor) -> torch.Tensor:
        return F.linear(hidden.to(self.weight.dtype), self.weight, self.bias)

    def transform(self, products: torch.Tensor) -> torch.Tensor:
        """What the model does to the output of its last linear layer."""
        if self.softcap is not None:
            return torch.tanh(products * (self.scale / self.softcap)) * self.softcap
        return products if self.scale == 1 else products * self.scale

    def map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Head":
        return replace(self, weight=change(self.weight), bias=None if self.bias is None else change(self.bias))

    def chunks(self, rows: int, longer: int = 1) -> list[slice]:
        """The rows whose logits are held at once. Even, as a last few rows would still pay for reading the head."""
        return _even(rows, longer * chunk_rows(len(self.weight), self.weight.is_cuda))


def slices_of(logits: torch.Tensor) -> list[slice]:
    """The rows of a chunk that go through a formula together. On a GPU it is compiled, and takes them all."""
    most = len(logits) if logits.is_cuda else LOGITS_IN_A_CORE * torch.get_num_threads() // logits.shape[1]
    return _even(len(logits), max(1, most))


def _even(rows: int, most: int) -> list[slice]:
    count = -(-rows // most)
    return [slice(index * rows // count, (index + 1) * rows // count) for index in range(count)]

"""Exponentials over a vocabulary, in base 2: on AMD's processors that is three times as fast as `exp`."""

import math

import torch
from torch import Tensor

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

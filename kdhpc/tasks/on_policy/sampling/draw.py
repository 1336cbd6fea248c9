"""A token for each row of logits, with noise that depends on the row's key alone.

The Gumbel-max trick picks a block of the vocabulary, and then a token in it. That is exact, takes the square root of
the vocabulary in random numbers, and unlike a cumulative sum is seldom swayed by rounding.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from kdhpc.tasks.on_policy.episode import Episode

GOLDEN, FIRST, SECOND = (number - 2**64 for number in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


def key_of_next(episode: Episode) -> int:
    return episode.seed + len(episode)


def _shifted(values: Tensor, bits: int) -> Tensor:
    return (values >> bits) & (2 ** (64 - bits) - 1)


def _mix(values: Tensor) -> Tensor:
    """SplitMix64's finaliser, on the device."""
    values = (values ^ _shifted(values, 30)) * FIRST
    values = (values ^ _shifted(values, 27)) * SECOND
    return values ^ _shifted(values, 31)


def draw(logits: Tensor, keys: Tensor, temperature: float) -> Tensor:
    """[rows], from logits [rows, vocabulary] and int64 keys [rows]."""
    if temperature == 0:
        return logits.argmax(-1)
    vocabulary = logits.shape[1]
    side = math.isqrt(vocabulary - 1) + 1
    blocks = F.pad(logits.float() / temperature, (0, side * side - vocabulary), value=-math.inf).view(-1, side, side)
    bits = _mix(_mix(keys)[:, None] + torch.arange(2 * side, device=keys.device) * GOLDEN)
    noise = -(-((_shifted(bits, 12).double() + 0.5) * 2.0**-52).log()).log()
    block = (blocks.logsumexp(-1) + noise[:, :side]).argmax(-1)
    inside = blocks.gather(1, block[:, None, None].expand(-1, 1, side))[:, 0]
    return block * side + (inside + noise[:, side:]).argmax(-1)

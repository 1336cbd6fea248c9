"""The output head: from last hidden states to the logits that the model itself would give."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from kdhpc.model.placement import LOGITS_IN_A_CHUNK


@dataclass(frozen=True)
class Head:
    weight: torch.Tensor  # [vocabulary, hidden]
    bias: torch.Tensor | None = None
    scale: float = 1.0
    softcap: float | None = None

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """[rows, vocabulary], in the weight's type."""
        return self.transform(F.linear(hidden.to(self.weight.dtype), self.weight, self.bias))

    def transform(self, products: torch.Tensor) -> torch.Tensor:
        """What the model does to the output of its last linear layer."""
        if self.softcap is not None:
            return torch.tanh(products * (self.scale / self.softcap)) * self.softcap
        return products if self.scale == 1 else products * self.scale


def chunk_rows(vocabulary: int, device: torch.device) -> int:
    """How many rows of logits to hold at once."""
    return min(4096, max(128, LOGITS_IN_A_CHUNK[device.type] // vocabulary // 128 * 128))

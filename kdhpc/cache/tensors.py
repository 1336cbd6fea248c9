"""Between tensors and the arrays that a part stores."""

import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from kdhpc.cache.cost import SCALE_GROUP
from kdhpc.cache.part import BFLOAT16, DIGEST, write_part
from kdhpc.model.head import Head


def as_array(tensor: Tensor) -> np.ndarray:
    return tensor.view(torch.uint16).numpy().view(BFLOAT16) if tensor.dtype == torch.bfloat16 else tensor.numpy()


def as_tensor(array: np.ndarray) -> Tensor:
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.uint16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def to_int8(states: Tensor) -> tuple[Tensor, Tensor]:
    """Values and scales. Groups are small, because a few channels of a layer's output dwarf the others."""
    groups = states.unflatten(1, (-1, math.gcd(states.shape[1], SCALE_GROUP)))
    scales = (groups.abs().amax(2).float() / 127).bfloat16()
    values = groups / scales.float().clamp(min=torch.finfo(torch.float32).tiny)[..., None]
    return values.round_().clamp_(-127, 127).to(torch.int8).flatten(1), scales


def from_int8(values: Tensor, scales: Tensor) -> Tensor:
    return (values.unflatten(1, (scales.shape[1], -1)) * scales[..., None]).flatten(1)


def write_head(path: Path, head: Head) -> None:
    tensors = {"weight": head.weight} | ({} if head.bias is None else {"bias": head.bias})
    arrays = {name: as_array(tensor.detach().cpu()) for name, tensor in tensors.items()}
    write_part(path, np.array(["head"], DIGEST), [arrays], {"scale": head.scale, "softcap": head.softcap})

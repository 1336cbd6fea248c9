"""What teaching costs in GPU time and in bytes, from token counts alone."""

from datetime import timedelta

import numpy as np
from rich.filesize import decimal

from kdhpc.model.sizes import ModelSizes, value_bytes
from kdhpc.spec.cache import Contents

GPU_FLOPS = 4e14  # assumed: a little over half of what an H100 sustains in bfloat16
USUAL_ENTRIES = 27  # assumed, for one target at temperature 1 and the default min_p
SCALE_GROUP = 32  # values of an 8-bit state that share a scale


def cache_bytes(
    tokens: np.ndarray | int,
    targets: np.ndarray | int,
    contents: Contents,
    sizes: ModelSizes,
    dtype: str = "bfloat16",
    entries: int | None = None,
) -> np.ndarray:
    """The bytes of parts. States are exact; entries depend on how sure the teacher is, unless `entries` are given."""
    if entries is None:
        usual = max(contents.temperatures) <= 1 and contents.min_p >= Contents().min_p
        entries = min(contents.top_k, USUAL_ENTRIES) if usual else contents.top_k
    sparse = entries * (4 if sizes.vocabulary <= 1 << 16 else 6) + 9 * len(contents.temperatures)
    layers = len(contents.layers) * (2 if contents.layer_dtype == "bfloat16" else 1 + 2 / SCALE_GROUP)
    state = sizes.hidden * (layers + contents.last_hidden * value_bytes(dtype))
    positions = tokens if contents.positions == "all" else targets
    return np.asarray(targets, float) * sparse + np.asarray(positions, float) * state


def gpu_seconds(cost: float, sizes: ModelSizes) -> float:
    return cost * sizes.flops_per_token / GPU_FLOPS


def describe_cost(tokens: int, seconds: float, size: float) -> str:
    time = timedelta(seconds=max(1, round(seconds)))
    return f"{tokens:,} tokens, about {time} of one H100's time and {decimal(round(size))}"

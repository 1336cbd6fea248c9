"""What a model costs in memory and work, from its files alone and without torch."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kdhpc.data.cost import CostModel
from kdhpc.errors import KdhpcError
from kdhpc.model.config import (
    EXPERT_COUNT_KEYS,
    HEAD_KEYS,
    LAYER_KEYS,
    MLP_WIDTH_KEYS,
    WIDTH_KEYS,
    context_of,
    is_masked,
    other_layer_types,
    read_config,
    stored_shapes,
    with_overrides,
)

EXPERT_TOKENS = 16_384  # without gradients, experts take this many at a time: hundreds of rows for each
MOST_CHUNK_ROWS, LOGITS_ON_A_GPU, LOGITS_ON_A_CPU = 4096, 2**29, 2**25  # in one chunk of the head's output


def value_bytes(dtype: str) -> int:
    return 4 if dtype == "float32" else 2


def chunk_rows(vocabulary: int, gpu: bool) -> int:
    return min(MOST_CHUNK_ROWS, max(128, (LOGITS_ON_A_GPU if gpu else LOGITS_ON_A_CPU) // vocabulary // 128 * 128))


@dataclass(frozen=True)
class ModelSizes:
    """Estimates, but for the plain dimensions. Bytes are for 16-bit activations; float32 takes twice as many."""

    parameters: int
    layer_parameters: int  # of the largest decoder layer
    hidden: int
    layers: int
    vocabulary: int
    context: int | None  # None if unbounded
    key_value_heads: int
    experts: int  # 0 for a dense model
    masked: bool  # a masked language model, not a causal one
    cost: CostModel
    flops_per_token: int  # of the linear work in one forward pass, without the head
    inference_bytes: int  # activations of one token, without gradients
    expert_bytes: int  # what experts need instead, for each of up to EXPERT_TOKENS
    training_bytes: int  # the same, kept for a backward pass
    compiled_bytes: int  # the same with compiled layers, which keep little but their products' inputs and outputs
    checkpointed_bytes: int  # the same with activation checkpointing


def model_sizes(folder: Path, overrides: Mapping[str, Any] | None = None) -> ModelSizes:
    """From config.json. Where the weights are there too, their headers give the exact number of parameters."""
    config = with_overrides(read_config(folder), overrides or {})
    shapes = {} if config.get("quantization_config") else stored_shapes(folder)
    sizes = sizes_of(config)
    if not shapes:
        return sizes
    embeddings = max((shape[0] for name, shape in shapes.items() if "embed" in name and shape), default=0)
    return replace(sizes, parameters=sum(map(math.prod, shapes.values())), vocabulary=sizes.vocabulary or embeddings)


def sizes_of(whole: Mapping[str, Any]) -> ModelSizes:
    config = whole.get("text_config") or whole

    listed = config.get("layer_types") or config.get("layers_block_type") or ()

    def number(*keys: str, default: int = 0) -> int:
        values = (max(value) if isinstance(value, list) and value else value for value in map(config.get, keys))
        return next((value for value in values if isinstance(value, int) and value > 0), default)

    hidden, layers = number(*WIDTH_KEYS), number(*LAYER_KEYS, default=len(listed))
    if not hidden or not layers:
        raise KdhpcError(f"The config of this '{whole.get('model_type')}' model gives no hidden size or layer count.")
    vocabulary = number("vocab_size")
    heads = number(*HEAD_KEYS, default=max(1, hidden // 128))
    key_value_heads = number("num_key_value_heads", default=heads)
    head = number("qk_nope_head_dim") + number("qk_rope_head_dim") or number("head_dim", default=hidden // heads)
    queries, keys = heads * head, key_value_heads * head
    attention = 2 * hidden * (queries + keys)
    if latent := number("kv_lora_rank"):
        values, query_rank = heads * number("v_head_dim"), number("q_lora_rank")
        attention = (query_rank * (hidden + queries) or hidden * queries) + latent * (hidden + 2 * values)
        attention += values * hidden

    gated = "intermediate_size" in config and config.get("hidden_act") not in ("gelu", "gelu_new", "relu", "relu2")
    unit = (3 if gated else 2) * hidden  # parameters for each unit of an MLP's width
    dense = number(*MLP_WIDTH_KEYS, default=4 * hidden)
    experts, expert = number(*EXPERT_COUNT_KEYS), number("moe_intermediate_size", "intermediate_size")
    common = number("shared_expert_intermediate_size") + number("n_shared_experts") * expert
    active_width = number("num_experts_per_tok", default=1) * expert + common if experts else dense
    stored_width = experts * expert + common if experts else dense
    step = number("decoder_sparse_step", "interleave_moe_layer_step", default=1)
    sparse_layers = max(0, layers - number("first_k_dense_replace")) // step if experts else 0

    def in_layers(width: int) -> int:
        return layers * attention + unit * (sparse_layers * width + (layers - sparse_layers) * dense)

    tied = config.get("tie_word_embeddings", whole.get("tie_word_embeddings", True))
    ends = vocabulary * hidden * (1 if tied else 2)
    # Values for each token in one layer. Each chosen expert gets its own copy of the token, and returns one.
    copies = 3 * number("num_experts_per_tok") * hidden if experts else 0
    in_attention, in_mlp = 5 * queries + 4 * keys, 4 * active_width + copies
    live = 6 * hidden + max(in_attention, in_mlp)
    kept = 10 * hidden + 6 * queries + 5 * keys + in_mlp
    kept_compiled = 5 * hidden + 3 * (queries + keys + active_width) + copies * 2 // 3
    if is_masked(whole) or other_layer_types(config):  # which are never compiled
        kept_compiled = kept
    return ModelSizes(
        parameters=in_layers(stored_width) + ends,
        layer_parameters=attention + unit * max(stored_width, dense),
        hidden=hidden,
        layers=layers,
        vocabulary=vocabulary,
        context=context_of(config),
        key_value_heads=key_value_heads,
        experts=experts,
        masked=is_masked(whole),
        cost=CostModel(2 * queries * layers / in_layers(active_width), vocabulary * hidden / in_layers(active_width)),
        flops_per_token=2 * in_layers(active_width),
        inference_bytes=2 * (6 * hidden + in_attention if experts else live),
        expert_bytes=2 * in_mlp if experts else 0,
        training_bytes=2 * (layers * kept + live),
        compiled_bytes=2 * (layers * kept_compiled + live),
        checkpointed_bytes=2 * (layers * hidden + kept + live),
    )

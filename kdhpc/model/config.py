"""What a model's folder says of it: its config, its adapter, and its weights' files and shapes.

Configs are read as plain JSON, without torch or transformers, so that login nodes can plan a job quickly. Families name
the same size differently, so each size has a list of keys.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kdhpc.errors import KdhpcError
from kdhpc.files import read_json

# The names that configs give one size.
WIDTH_KEYS = ("hidden_size", "n_embd", "d_model", "dim")
LAYER_KEYS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
HEAD_KEYS = ("num_attention_heads", "n_head", "n_heads", "num_heads")
MLP_WIDTH_KEYS = ("intermediate_size_mlp", "intermediate_size", "n_inner", "ffn_dim", "hidden_dim")
EXPERT_COUNT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
DTYPE_KEYS = ("dtype", "torch_dtype")
# Formats that transformers can widen as it loads them. The others need their own kernels.
DEQUANTISERS = {"fp8": "FineGrainedFP8Config", "mxfp4": "Mxfp4Config"}

INDEX = "model.safetensors.index.json"
ADAPTER_FILES = ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# Patterns of what goes with the weights. Other copies of the weights, and whatever else lies there, do not match.
TOKENIZER_SIDE_FILES = (
    "tokenizer*.json",
    "tokenizer.model*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "tekken.json",
    "*piece*.model",
    "spm.model",
    "*.tiktoken",
    "tiktoken.model",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
)
SIDE_FILES = (*TOKENIZER_SIDE_FILES, "*processor_config.json", "generation_config.json")


def read_config(folder: Path) -> dict[str, Any]:
    try:
        return read_json(folder / "config.json")
    except (OSError, ValueError) as error:
        raise KdhpcError(f"{folder} is not a model: cannot read its config.json ({error}).") from None


def require_loadable(config: Mapping[str, Any], name: Path | str, partitioned: bool) -> None:
    """Refuses quantised weights that cannot be widened as they are loaded."""
    stored = config.get("quantization_config")
    method = stored and stored.get("quant_method", "an unnamed method")
    if method and (partitioned or method not in DEQUANTISERS):
        way = "shard it" if method in DEQUANTISERS else "load it"
        raise KdhpcError(f"{name} is quantised with {method}, and kdhpc cannot {way}. Use its 16-bit weights.")


def saved_dtype(folder: Path) -> str:
    """The type that `from_pretrained` gives the weights."""
    config = read_config(folder)
    return next((config[key] for key in DTYPE_KEYS if config.get(key)), "float32")


def has_adapter(folder: Path) -> bool:
    if not (folder / ADAPTER_CONFIG).is_file():
        return False
    if not (folder / ADAPTER_WEIGHTS).is_file():
        raise KdhpcError(f"The adapter in {folder} has no {ADAPTER_WEIGHTS}. Save it again with `save_pretrained`.")
    return True


def adapter_base(folder: Path) -> tuple[str, str | None] | None:
    """Of a folder that holds a PEFT adapter and no model: the name or path of its base model, and the revision."""
    if not (folder / ADAPTER_CONFIG).is_file() or (folder / "config.json").is_file():
        return None
    try:
        config = read_json(folder / ADAPTER_CONFIG)
    except (OSError, ValueError) as error:
        raise KdhpcError(f"Cannot read {folder / ADAPTER_CONFIG}: {error}") from None
    if not isinstance(config, dict) or not config.get("base_model_name_or_path"):
        raise KdhpcError(f"{folder / ADAPTER_CONFIG} names no base model. Set its `base_model_name_or_path`.")
    return str(config["base_model_name_or_path"]), config.get("revision")


def with_overrides(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """`config` with `overrides` merged in. Those of a model that also sees images go to its text model."""
    if config.get("text_config") and "text_config" not in overrides:
        overrides = {"text_config": overrides}
    return merge_configs(merge_configs({}, config), overrides)


def merge_configs(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    result = dict(base)
    for key, value in changes.items():
        if key in ("rope_scaling", "rope_parameters") and isinstance(value, Mapping):  # model cards use either name
            key, value = "rope_parameters", {"rope_type" if name == "type" else name: value[name] for name in value}
        if isinstance(value, Mapping):
            value = merge_configs(result.get(key) or {}, value)
        result[key] = value
    return result


def weight_files(folder: Path) -> list[Path]:
    """The safetensors files that `from_pretrained` would read."""
    single, index = folder / "model.safetensors", folder / INDEX
    if single.exists():
        return [single]
    return [folder / name for name in sorted(set(read_json(index)["weight_map"].values()))] if index.exists() else []


def stored_shapes(folder: Path) -> dict[str, list[int]]:
    """From the files' headers alone. `safe_open` would map each whole file, which a login node's limits may forbid."""
    shapes: dict[str, list[int]] = {}
    try:
        for path in weight_files(folder):
            with path.open("rb") as file:
                header = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), 100_000_000)))
            shapes |= {name: entry["shape"] for name, entry in header.items() if name != "__metadata__"}
    except (OSError, ValueError):
        return {}  # not fetched yet, or damaged, which loading reports
    return shapes


def rope_settings(config: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """The RoPE parameters of a text model: one set, or one for each type of layer."""
    rope = config.get("rope_parameters") or {}
    return [value for value in rope.values() if isinstance(value, Mapping)] or [rope]


def rope_switches(config: Mapping[str, Any]) -> set[int]:
    """The lengths beyond which a row has other rotary frequencies. Dynamic scaling begins past the context."""
    return {
        rope.get("original_max_position_embeddings") or config["original_max_position_embeddings"]
        for rope in rope_settings(config)
        if rope.get("rope_type") == "longrope" or "long_mscale" in rope
    }


def other_layer_types(config: Mapping[str, Any]) -> list[str]:
    """Those of a text model's layers that are no plain attention, such as recurrent ones."""
    return sorted(set(config.get("layer_types") or ()) - {"full_attention", "sliding_attention", "chunked_attention"})


def is_masked(config: Mapping[str, Any]) -> bool:
    return any(name.endswith("ForMaskedLM") for name in config.get("architectures") or ())


def context_of(config: Mapping[str, Any]) -> int | None:
    keys = ("max_position_embeddings", "n_positions", "max_seq_len")
    context = next((config[key] for key in keys if config.get(key)), -1)
    if context < 0:
        return None
    if is_masked(config) and config.get("pad_token_id") == 1 and context % 256 == 2:
        return context - 2  # RoBERTa and its kin count positions from after the padding id
    stretched = [
        int((rope.get("original_max_position_embeddings") or context) * (rope.get("factor") or 1))
        for rope in rope_settings(config)
        if rope.get("rope_type") == "yarn"
    ]
    return max([context, *stretched])

"""Loads a model from a folder: whole, or as each rank's ZeRO-3 slices."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from safetensors import SafetensorError

from kdhpc.errors import KdhpcError, did_you_mean
from kdhpc.model.checkpoint import Checkpoint
from kdhpc.model.config import is_masked, read_config, weight_files, with_overrides
from kdhpc.model.memory import is_out_of_memory
from kdhpc.model.ranks import Ranks, import_deepspeed
from kdhpc.model.sizes import sizes_of
from kdhpc.model.structure import decoder_layers
from kdhpc.spec.models import ModelSettings

# Formats that transformers can widen as it loads them. The others need their own kernels.
DEQUANTISERS = {"fp8": "FineGrainedFP8Config", "mxfp4": "Mxfp4Config"}
LARGE_LAYER = 2**28  # parameters; gathered weight by weight, because gathering in one piece holds a layer twice


def load_model(
    folder: Path, settings: ModelSettings, dtype: torch.dtype, ranks: Ranks, partitioned: bool, on_host: bool = False
) -> Any:
    """The model on this rank's device, or with `on_host` in host memory. Weights are never left random."""
    transformers.logging.disable_progress_bar()
    config = load_config(folder, settings)
    stored = getattr(config, "quantization_config", None)
    quantised = stored and stored.get("quant_method", "an unnamed method")
    if quantised and (partitioned or quantised not in DEQUANTISERS):
        way = "shard it" if quantised in DEQUANTISERS else "load it"
        raise KdhpcError(f"{folder} is quantised with {quantised}, and kdhpc cannot {way}. Use its 16-bit weights.")
    try:
        if partitioned:
            return _load_slices(folder, config, settings, dtype, ranks, on_host)
        return _load_whole(folder, config, settings, dtype, torch.device("cpu") if on_host else ranks.device)
    except (OSError, SafetensorError) as error:
        raise KdhpcError(f"Cannot read the weights in {folder}: {error}") from None


def load_config(folder: Path, settings: ModelSettings) -> Any:
    stored = read_config(folder)
    if stored.get("model_type") not in transformers.CONFIG_MAPPING and not settings.trust_remote_code:
        remedy = "Set `trust_remote_code` to run its own code" if "auto_map" in stored else "Upgrade transformers"
        raise KdhpcError(f"transformers does not know the '{stored.get('model_type')}' model in {folder}. {remedy}.")
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=settings.trust_remote_code)
    if not settings.config:
        return config
    values = config.to_dict()
    known = {*values, *(values.get("text_config") or ()), "rope_scaling"}
    for key in sorted(settings.config.keys() - known):
        raise KdhpcError(f"The config of {folder} has no key '{key}' to override. {did_you_mean(key, known)}")
    if "layer_types" not in (stored.get("text_config") or stored):  # derived, perhaps from what is overridden
        (values.get("text_config") or values).pop("layer_types", None)
    return type(config).from_dict(with_overrides(values, settings.config))


def shard_by_layer(model: Any) -> None:
    """Has ZeRO-3 gather each decoder layer in one piece. Call it before `deepspeed.initialize`."""
    deepspeed = import_deepspeed()
    for layer in decoder_layers(model):
        deepspeed.utils.set_z3_leaf_module(layer, True)
        # Experts that are modules of their own get a gradient on some ranks only, which a leaf makes up for.
        unfused = any(isinstance(part, torch.nn.ModuleList) for part in layer.modules())
        for weight in layer.parameters():
            weight.reduced_with_layer = unfused  # type: ignore[attr-defined]
    # DeepSpeed reduces a leaf's gradients after each of its calls. That is too early for a layer that runs twice
    # before one backward pass, or whose input is frozen, so other weights are reduced when their gradient is there.
    deepspeed.runtime.zero.stage3.z3_leaf_parameter = lambda weight: getattr(weight, "reduced_with_layer", False)


def _model_class(config: Any) -> Any:
    return transformers.AutoModelForMaskedLM if is_masked(config.to_dict()) else transformers.AutoModelForCausalLM


def _load_whole(folder: Path, config: Any, settings: ModelSettings, dtype: torch.dtype, device: torch.device) -> Any:
    extra: dict[str, Any] = {"device_map": {"": device}} if device.type == "cuda" else {}
    if quantised := getattr(config, "quantization_config", None):
        extra["quantization_config"] = getattr(transformers, DEQUANTISERS[quantised["quant_method"]])(dequantize=True)
    try:
        model, report = _model_class(config).from_pretrained(
            folder,
            config=config,
            dtype=dtype,
            trust_remote_code=settings.trust_remote_code,
            ignore_mismatched_sizes=True,  # to report them below
            output_loading_info=True,
            **extra,
        )
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise KdhpcError(f"The model in {folder} does not fit on one device. Shard it over more ranks.") from None
        if quantised:
            raise KdhpcError(f"Cannot widen the {quantised['quant_method']} weights in {folder}: {error}") from None
        if weight_files(folder):  # transformers does not name the weight whose parts do not fit together
            checkpoint = Checkpoint(folder, _skeleton(config, settings, dtype))
            _require(folder, checkpoint.missing() - checkpoint.ties().keys())
        raise
    _require(folder, {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])})
    if quantised:
        model._weight_conversions = None  # or saving would quantise the weights again
        for weight in model.parameters():
            if weight.dtype == torch.bfloat16:  # what some formats are widened to, whatever is asked for
                weight.data = weight.data.to(dtype)
    return model


def _skeleton(config: Any, settings: ModelSettings, dtype: torch.dtype) -> Any:
    """The model with its buffers computed, and no memory behind its weights."""
    with init_empty_weights(include_buffers=False):
        return _model_class(config).from_config(config, dtype=dtype, trust_remote_code=settings.trust_remote_code)


def _require(folder: Path, missing: Collection[str]) -> None:
    if missing:
        names = ", ".join(sorted(missing)[:3]) + (f" and {len(missing) - 3} more" if len(missing) > 3 else "")
        raise KdhpcError(f"{folder} has no weights of the right shape for {names}.")


def _load_slices(
    folder: Path, config: Any, settings: ModelSettings, dtype: torch.dtype, ranks: Ranks, on_host: bool
) -> Any:
    if not weight_files(folder):
        raise KdhpcError(f"{folder} has no safetensors files, which sharded loading reads. Save it again as such.")
    model = _skeleton(config, settings, dtype)
    if (folder / "generation_config.json").exists():
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    checkpoint = Checkpoint(folder, model)
    ties = checkpoint.ties()
    _require(folder, checkpoint.missing() - ties.keys())

    deepspeed = import_deepspeed()
    place = {"remote_device": "cpu", "pin_memory": ranks.device.type == "cuda"} if on_host else {}
    partitioner = deepspeed.zero.Init(dtype=dtype, **place)
    partitioner.allgather_sequential = sizes_of(config.to_dict()).layer_parameters >= LARGE_LAYER
    wide = None if on_host else deepspeed.runtime.keep_in_fp32.keep_in_fp32_pattern(model, None, dtype)
    for name, empty in list(model.named_parameters(remove_duplicate=False)):
        if name in ties:
            continue
        own_dtype = torch.float32 if wide and wide.search(name) else dtype
        weight: Any = torch.nn.Parameter(torch.empty(empty.shape, dtype=own_dtype, device=ranks.device))
        # As a context, Init would also broadcast each whole weight from the first rank.
        partitioner._convert_to_deepspeed_param(weight)
        weight.partition()
        size = weight.ds_tensor.numel()
        start, stop = (min(rank * size, empty.numel()) for rank in (ranks.rank, ranks.rank + 1))
        weight.ds_tensor[: stop - start] = checkpoint.read(name, start, stop)
        _assign(model, name, weight)
    for name, source in ties.items():
        _assign(model, name, model.get_parameter(source))
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        if name in checkpoint:
            stored = checkpoint.read(name, 0, buffer.numel()).view(buffer.shape)
            buffer = stored.to(torch.promote_types(stored.dtype, buffer.dtype), copy=True)
        _assign(model, name, buffer.to(ranks.device))
    return model.eval()


def _assign(model: Any, name: str, tensor: torch.Tensor) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, tensor)

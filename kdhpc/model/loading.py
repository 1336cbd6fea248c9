"""Loads a model from a folder, merged with any adapter that lies there: whole, or as each rank's ZeRO-3 slices.

A whole model comes from `from_pretrained`. For slices, a skeleton without weights is built, and each rank reads only
its own range of each weight from the files, so no process ever holds the whole model. The same skeleton serves to
check a job's overrides of a config before the weights are there.
"""

import copy
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from safetensors import SafetensorError

from kdhpc.errors import KdhpcError, did_you_mean, shortened
from kdhpc.model.config import (
    ADAPTER_FILES,
    DEQUANTISERS,
    has_adapter,
    is_masked,
    merge_configs,
    read_config,
    require_loadable,
    stored_shapes,
    weight_files,
    with_overrides,
)
from kdhpc.model.memory import is_out_of_memory
from kdhpc.model.mesh import Mesh
from kdhpc.model.sizes import sizes_of
from kdhpc.model.structure import decoder_layers, head_and_embedding_names
from kdhpc.model.weights import Checkpoint, merged_weights, round_stochastically
from kdhpc.patches.deepspeed import Partitioner, float32_weights, gather_as_one, whole_shape
from kdhpc.patches.transformers import forget_weight_conversions
from kdhpc.spec.sections import ModelSettings

LARGE_LAYER = 2**28  # parameters; gathered weight by weight, because gathering in one piece holds a layer twice


def load_model(
    folder: Path, settings: ModelSettings, dtype: torch.dtype, mesh: Mesh, partitioned: bool, on_host: bool = False
) -> Any:
    """The model on this rank's device, or with `on_host` in host memory. Weights are never left random."""
    transformers.logging.disable_progress_bar()
    config = load_config(folder, settings)
    require_loadable(config.to_dict(), folder, partitioned)
    try:
        if partitioned:
            return _load_slices(folder, config, settings, dtype, mesh, on_host)
        return _load_whole(folder, config, settings, dtype, torch.device("cpu") if on_host else mesh.device)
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
    if (key := min(settings.config.keys() - known, default=None)) is not None:
        raise KdhpcError(f"The config of {folder} has no key '{key}' to override. {did_you_mean(key, known)}")
    if "layer_types" not in (stored.get("text_config") or stored):  # derived, perhaps from what is overridden
        (values.get("text_config") or values).pop("layer_types", None)
    return type(config).from_dict(with_overrides(values, settings.config))


def _load_whole(folder: Path, config: Any, settings: ModelSettings, dtype: torch.dtype, device: torch.device) -> Any:
    extra: dict[str, Any] = {"device_map": {"": device}} if device.type == "cuda" else {}
    if quantised := getattr(config, "quantization_config", None):
        extra["quantization_config"] = getattr(transformers, DEQUANTISERS[quantised["quant_method"]])(dequantize=True)
    try:
        with _without_adapter(folder) as base:
            model, report = _model_class(config).from_pretrained(
                base,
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
            checkpoint = Checkpoint(folder, skeleton(config, settings, dtype))
            _require_none_missing(folder, checkpoint.missing() - checkpoint.ties().keys())
        raise
    _require_none_missing(folder, {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])})
    if quantised:
        forget_weight_conversions(model)
        for weight in model.parameters():
            if weight.dtype == torch.bfloat16:  # what some formats are widened to, whatever is asked for
                weight.data = weight.data.to(dtype)
    if has_adapter(folder):
        model.name_or_path = model.config.name_or_path = str(folder)  # where its own code is looked for
        merge_adapter(model, folder, settings)
    return model


@contextmanager
def _without_adapter(folder: Path) -> Iterator[Path]:
    """`from_pretrained` would wrap the model in an adapter that it finds, and report on that one's weights alone."""
    if not has_adapter(folder):
        yield folder
        return
    with tempfile.TemporaryDirectory() as links:
        for file in folder.absolute().iterdir():
            if file.name not in ADAPTER_FILES:
                Path(links, file.name).symlink_to(file)
        yield Path(links)


def _load_slices(
    folder: Path, config: Any, settings: ModelSettings, dtype: torch.dtype, mesh: Mesh, on_host: bool
) -> Any:
    if not weight_files(folder):
        raise KdhpcError(f"{folder} has no safetensors files, which sharded loading reads. Save it again as such.")
    model = skeleton(config, settings, dtype)
    if (folder / "generation_config.json").exists():
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    checkpoint = Checkpoint(folder, model)
    ties = checkpoint.ties()
    _require_none_missing(folder, checkpoint.missing() - ties.keys())

    is_large = sizes_of(config.to_dict()).layer_parameters >= LARGE_LAYER
    partitioner = Partitioner(dtype, mesh.device, mesh.rank, on_host, gathers_singly=is_large)
    wide = None if on_host else float32_weights(model, dtype)

    def own_slice(name: str, read_range: Callable[[int, int], torch.Tensor]) -> torch.Tensor:
        own_dtype = torch.float32 if wide and wide.search(name) else dtype
        return partitioner.weight(whole_shape(model.get_parameter(name)), own_dtype, read_range)

    def whole(name: str) -> torch.Tensor:
        return checkpoint.read_whole(ties.get(name, name)).to(model.get_parameter(name).dtype)

    def slice_of(name: str, values: torch.Tensor) -> torch.Tensor:
        return own_slice(name, lambda start, stop: values.flatten()[start:stop])

    for name in [name for name, _ in model.named_parameters(remove_duplicate=False) if name not in ties]:
        _assign(model, name, own_slice(name, partial(checkpoint.read, name)))
    for name, source in ties.items():
        _assign(model, name, model.get_parameter(source))
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        if name in checkpoint:
            stored = checkpoint.read(name, 0, buffer.numel()).view(buffer.shape)
            buffer = stored.to(torch.promote_types(stored.dtype, buffer.dtype), copy=True)
        _assign(model, name, buffer.to(mesh.device))
    if has_adapter(folder):
        _merge(model, folder, settings, whole, slice_of)
    return model.eval()


def shard_by_layer(model: Any) -> None:
    """Has ZeRO-3 gather each decoder layer in one piece. Call it before `deepspeed.initialize`."""
    for layer in decoder_layers(model):
        # Experts that are modules of their own get a gradient on some ranks only, which reducing as one makes up for.
        gather_as_one(layer, reduce_as_one=any(isinstance(part, torch.nn.ModuleList) for part in layer.modules()))


def merge_adapter(model: Any, folder: Path, settings: ModelSettings) -> None:
    """Merges the adapter in `folder` into a whole model."""

    def parameter(name: str, values: torch.Tensor) -> torch.Tensor:
        return torch.nn.Parameter(values.to(model.get_parameter(name).device))

    _merge(model, folder, settings, model.get_parameter, parameter)


def _merge(
    model: Any,
    folder: Path,
    settings: ModelSettings,
    read: Callable[[str], torch.Tensor],
    parameter: Callable[[str, torch.Tensor], torch.Tensor],
) -> None:
    """`read` gives a whole weight of the base model, and `parameter` makes what the model holds of a new one."""
    head, embeddings = head_and_embedding_names(model)
    tied = {head, embeddings} if model.get_parameter(head) is model.get_parameter(embeddings) else set()
    ends = {}
    for name, exact in merged_weights(folder, skeleton(model.config, settings, torch.float32), read):
        dtype = model.get_parameter(name).dtype
        values = round_stochastically(exact, dtype, embeddings if name in tied else name)
        if name in tied:
            ends[name] = values
        else:
            _assign(model, name, parameter(name, values))
    if not ends:
        return
    ends = {name: ends[name] if name in ends else read(name).detach().cpu() for name in tied}
    _assign(model, embeddings, parameter(embeddings, ends[embeddings]))
    if torch.equal(ends[head], ends[embeddings]):
        _assign(model, head, model.get_parameter(embeddings))
    else:  # an adapter on one of the two leaves the other as it was
        _assign(model, head, parameter(head, ends[head]))
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
        model.all_tied_weights_keys = {k: v for k, v in model.all_tied_weights_keys.items() if k not in tied}


def skeleton(config: Any, settings: ModelSettings, dtype: torch.dtype) -> Any:
    """The model with its buffers computed, and no memory behind its weights."""
    config = copy.deepcopy(config)
    with init_empty_weights(include_buffers=False):
        return _model_class(config).from_config(config, dtype=dtype, trust_remote_code=settings.trust_remote_code)


def empty_model(config: Any, settings: ModelSettings) -> Any:
    """It takes no memory, for weights or for buffers."""
    with torch.device("meta"):
        model = skeleton(config, settings, torch.float32)
    model.tie_weights()
    return model


def _model_class(config: Any) -> Any:
    if is_masked(config.to_dict()):
        return transformers.AutoModelForMaskedLM
    own_code = "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or ())
    if own_code or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not config.is_encoder_decoder:
        return transformers.AutoModelForImageTextToText  # such as Mistral 3, whose text model has no class of its own
    raise KdhpcError(f"{config.name_or_path} holds a '{config.model_type}' model, which is no causal language model.")


def _require_none_missing(folder: Path, missing: Collection[str]) -> None:
    if missing:
        names = ", ".join(sorted(missing)[:3]) + (f" and {len(missing) - 3} more" if len(missing) > 3 else "")
        raise KdhpcError(f"{folder} has no weights of the right shape for {names}.")


def _assign(model: Any, name: str, tensor: torch.Tensor) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, tensor)


def require_overrides_fit(folder: Path, model: ModelSettings, saved_with: dict[str, Any], role: str) -> None:
    """`saved_with` are the overrides of the arms that the model comes from, which its weights have already."""
    source = f"arm '{model.arm}'" if model.arm else model.model
    before = model.model_copy(update={"config": saved_with})
    stored_config = load_config(folder, before)
    stored = _weights(stored_config, before)
    try:
        after = model.model_copy(update={"config": merge_configs(saved_with, model.config)})
        config = load_config(folder, after)
        layers, stored_layers = (sizes_of(one.to_dict()).layers for one in (config, stored_config))
        if layers > stored_layers:  # so many might take for ever to build
            raise KdhpcError(f"It gives {layers:,} layers, and {source} has weights for {stored_layers:,}.")
        wanted = _weights(config, after)
    except KdhpcError as error:
        raise KdhpcError(f"{role}.config: {error}") from None
    except Exception as error:  # each architecture has its own checks, and its own classes of error
        cause = shortened(" ".join(f"{type(error).__name__}: {error}".split()), 300)
        raise KdhpcError(f"{role}.config makes no valid '{stored_config.model_type}' model. {cause}") from None

    for name, weight in wanted.items():
        if name not in stored:
            raise KdhpcError(f"{role}.config needs the weight {name}, which {source} lacks. Remove that override.")
        if weight.shape != stored[name].shape:
            raise KdhpcError(
                f"{role}.config gives {name} the shape {list(weight.shape)}, and {source} has it as "
                f"{list(stored[name].shape)}. An override cannot resize a weight: remove it, or name another model."
            )
    # A checkpoint holds tied weights once as a rule, but some hold both.
    in_files = stored_shapes(folder)
    if in_files and _distinct(wanted) > max(_distinct(stored), len(in_files)):
        raise KdhpcError(f"{role}.config unties weights that {source} stores only once. Remove that override.")


def _weights(config: Any, settings: ModelSettings) -> dict[str, torch.Tensor]:
    return dict(empty_model(config, settings).named_parameters(remove_duplicate=False))


def _distinct(weights: dict[str, torch.Tensor]) -> int:
    return len(set(map(id, weights.values())))

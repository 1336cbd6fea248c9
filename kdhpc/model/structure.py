"""Finds the parts of a stock transformers model, whatever its family calls them.

The parts are found by their roles: the decoder holds the token embeddings, and its layers are the list that is as long
as the config says. These functions walk the model's modules, so code that runs for every pack keeps their results.
"""

from typing import Any

import transformers
from torch import nn

from kdhpc.errors import KdhpcError
from kdhpc.patches.deepspeed import whole_shape

MLP_NAMES = ("mlp", "feed_forward", "block_sparse_moe")


def decoder(model: Any) -> Any:
    """The innermost model that holds the token embeddings: from tokens to last hidden states."""
    embeddings = model.get_input_embeddings()
    models = [module for module in model.modules() if isinstance(module, transformers.PreTrainedModel)]
    return [each for each in models if any(module is embeddings for module in each.modules())][-1]


def text_config(model: Any) -> Any:
    return decoder(model).config


def sees_more_than_text(model: Any) -> bool:
    """Whether it has parts beside its text model, such as a vision tower."""
    return getattr(model.config, "text_config", None) is not None


def decoder_layers(model: Any) -> nn.ModuleList:
    count = text_config(model).num_hidden_layers
    for module in decoder(model).modules():
        if isinstance(module, nn.ModuleList) and len(module) == count:
            return module
    raise KdhpcError(f"{type(model).__name__} is not supported: it has no list of its {count} decoder layers.")


def mlp_of(layer: nn.Module) -> nn.Module | None:
    return next((module for name, module in layer.named_children() if name in MLP_NAMES), None)


def name_of(model: nn.Module, module: nn.Module) -> str:
    return next(name for name, each in model.named_modules() if each is module)


def head_and_embedding_names(model: Any) -> tuple[str, str]:
    """The names of the two weights that may be tied."""
    head, embeddings = name_of(model, model.get_output_embeddings()), name_of(model, model.get_input_embeddings())
    return f"{head}.weight", f"{embeddings}.weight"


def trained_values(module: nn.Module) -> int:
    return sum(whole_shape(weight).numel() for weight in module.parameters() if weight.requires_grad)


def first_tensor(output: Any) -> Any:
    """The states that a module returned, alone or at the head of a tuple."""
    return output[0] if isinstance(output, tuple | list) else output


def with_first_tensor(output: Any, tensor: Any) -> Any:
    return (tensor, *output[1:]) if isinstance(output, tuple | list) else tensor

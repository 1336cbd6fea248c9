"""What a model does that packs must respect, read from its config, its modules and its calls to attention."""

import inspect
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from kdhpc.model.attention import MaskMaker, PackMask
from kdhpc.model.config import other_layer_types, rope_settings
from kdhpc.model.forest import Reach
from kdhpc.model.structure import decoder_layers, text_config

# Arguments that reach the attention function and do not change its result. The window comes with the mask.
HARMLESS = {"position_ids", "use_cache", "sliding_window", "is_causal", "output_attentions", "output_router_logits"}


@dataclass(frozen=True)
class Call:
    """One kind of call to attention, with which a kernel can be tried."""

    heads: int
    key_heads: int
    size: int
    value_size: int
    dtype: torch.dtype
    softcap: float | None
    sinks: bool
    reach: Reach


@dataclass
class Watcher:
    """Watches a trial pass. It notes what it sees and never raises, so that sharded ranks finish the pass."""

    calls: list[Call] = field(default_factory=list)
    unsupported: list[str] = field(default_factory=list)  # our attention cannot serve
    unmergeable: list[str] = field(default_factory=list)  # it can, one path at a time

    def __call__(self, maker: MaskMaker) -> MaskMaker:
        def watched(reach: Reach, request: dict[str, Any]) -> PackMask:
            def see(module: nn.Module, *arguments: Any) -> None:
                if not _same_rule(reach, request):
                    self.unsupported.append("its attention mask is not causal, sliding or chunked")
                self._see(reach, module, *arguments)

            return replace(maker(reach, request), watcher=see)

        return watched

    def _see(self, reach: Reach, module: nn.Module, *arguments: Any) -> None:
        query, key, value, softcap, sinks, others = arguments
        shapes = query.shape[1], key.shape[1], query.shape[3], value.shape[3]
        self.calls.append(Call(*shapes, query.dtype, softcap, sinks is not None, reach))
        for name in others:
            if name not in HARMLESS and others[name] is not None and others[name] is not False:
                self.unsupported.append(f"its attention takes an argument '{name}'")
        if "arange" in inspect.unwrap(type(module).forward).__code__.co_names:
            self.unmergeable.append("its attention numbers the tokens itself")


def _same_rule(reach: Reach, request: dict[str, Any]) -> bool:
    """Whether the model's own mask function agrees with `reach`, at the start and around the window's edges."""
    if request.get("use_vmap"):  # the model added a rule of its own
        return False
    size = reach.window or reach.chunk or 1000
    depth = np.unique(np.maximum(np.add.outer([0, size, 2 * size], np.arange(-2, 3)), 0))
    expected = (depth[None] <= depth[:, None]) & (depth[None] >= reach.lowest(depth)[:, None])
    places = torch.as_tensor(depth, device=request["device"])
    zero = places.new_zeros(())
    actual: Tensor = request["mask_function"](zero, zero, places[:, None], places[None])
    return bool((actual.cpu().numpy() == expected).all())


def recurrence(model: Any) -> str | None:
    """Why the model's layers carry state from one token to the next other than by attention, if they do."""
    others = other_layer_types(text_config(model).to_dict())
    if others:
        return f"it has layers of the type '{others[0]}'"
    if any(isinstance(module, nn.Conv1d) for module in decoder_layers(model).modules()):
        return "it has convolutions over the tokens"
    return None


def rope_switches(model: Any) -> set[int]:
    """The lengths beyond which a row has other rotary frequencies. Dynamic scaling begins past the context."""
    config = text_config(model).to_dict()
    return {
        rope.get("original_max_position_embeddings") or config["original_max_position_embeddings"]
        for rope in rope_settings(config)
        if rope.get("rope_type") == "longrope" or "long_mscale" in rope
    }

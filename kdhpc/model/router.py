"""The load-balancing loss of a mixture of experts."""

from typing import Any

import torch
from torch import Tensor, nn

from kdhpc.model.structure import decoder, text_config


class Routers:
    """Catches the logits of the routers that the model declares. A dense model has none."""

    def __init__(self, model: Any, layers: nn.ModuleList) -> None:
        config = text_config(model)
        self.coefficient = getattr(config, "router_aux_loss_coef", None) or 0.0
        self._chosen = getattr(config, "num_experts_per_tok", 1)
        declared = (decoder(model)._can_record_outputs or {}).get("router_logits") if self.coefficient else None
        recorders = declared if isinstance(declared, list) else [declared] if declared else []
        self._of_layer: list[list[nn.Module]] = [[] for _ in layers]
        for routers, layer in zip(self._of_layer, layers, strict=True):
            for name, module in layer.named_modules():
                for recorder in recorders:
                    if _matches(recorder, name, module):
                        module.register_forward_hook(_keep_logits)
                        module.__dict__.update(logits_index=getattr(recorder, "index", 0), caught_logits=None)
                        routers.append(module)

    def __bool__(self) -> bool:
        return any(self._of_layer)

    def take(self, layer: int) -> list[Tensor]:
        """The logits from that layer's last run, each [nodes, experts]."""
        caught = [router.__dict__["caught_logits"] for router in self._of_layer[layer]]
        for router in self._of_layer[layer]:
            router.__dict__["caught_logits"] = None
        return [logits.flatten(0, -2) for logits in caught if logits is not None]

    def loss(self, logits: list[list[Tensor]], real: Tensor) -> Tensor:
        """The Switch Transformer's loss, times the config's coefficient. `logits` is by pass, then by router."""
        weights = real.float() / (real.sum().clamp(min=1) * len(logits[0]))
        probability = load = weights.new_zeros(logits[0][0].shape[-1])
        for passes in zip(*logits, strict=True):
            probabilities = torch.cat(passes).float().softmax(-1)
            chosen = torch.zeros_like(probabilities).scatter_(1, probabilities.topk(self._chosen).indices, 1.0)
            probability, load = probability + weights @ probabilities, load + weights @ chosen
        return self.coefficient * len(load) * (load * probability).sum()


def _matches(recorder: Any, name: str, module: nn.Module) -> bool:
    if isinstance(recorder, type):
        return isinstance(module, recorder)
    named = recorder.layer_name is None or f".{recorder.layer_name.strip('.')}." in f".{name}."
    return named and recorder.target_class is not None and isinstance(module, recorder.target_class)


def _keep_logits(router: Any, _: Any, output: Any) -> None:
    # An attribute, not a growing list, on whose length a compiled layer would specialise.
    router.caught_logits = output[router.logits_index] if isinstance(output, tuple) else output

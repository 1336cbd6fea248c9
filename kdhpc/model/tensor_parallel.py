"""DeepSpeed's tensor parallelism over the decoder layers of a dense teacher."""

from typing import Any

import torch
from torch import Tensor, nn

from kdhpc.errors import KdhpcError
from kdhpc.model.ranks import Ranks, import_deepspeed
from kdhpc.model.structure import decoder, text_config

STYLES = {"colwise": "column", "rowwise": "row"}


def split_layers(model: Any, ranks: Ranks) -> list[nn.Module]:
    """Divides the layers as the model's own plan says, from host memory onto the device. The head stays whole.

    Returns the modules that end in an all-reduce.
    """
    config = text_config(model)
    plan = {name: style for name, style in (config.base_model_tp_plan or {}).items() if name.startswith("layers.")}
    others = sorted(style for style in plan.values() if style not in STYLES and not style.startswith("replicated"))
    if others or not plan:
        lack = f"needs the style '{others[0]}'" if others else "has no plan for it"
        raise KdhpcError(f"Tensor parallelism cannot be used: {type(model).__name__} {lack}. Set `sharding: zero3`.")
    deepspeed = import_deepspeed()
    deepspeed.init_distributed()
    from deepspeed.module_inject.auto_tp import AutoTP
    from deepspeed.module_inject.autotp_config import AutoTPConfig
    from deepspeed.module_inject.layers import LinearAllreduce
    from deepspeed.module_inject.tp_plan_converter import TPPlanConverter

    # AutoTP alone, not an engine: that would first copy the whole model to the device.
    specs = TPPlanConverter.convert({name: style for name, style in plan.items() if style in STYLES})
    inner = decoder(model)
    splitter = AutoTP(
        inner, (), "", None, (nn.Linear, nn.Embedding), None,
        partition_config=AutoTPConfig(tp_size=ranks.size, layer_specs=specs), model_config=config, training_mode=False,
    )  # fmt: skip
    splitter.set_tensor_parallel_config(ranks.size, torch.distributed.group.WORLD)
    splitter.update_linear_policies()
    splitter._replace_module(inner)
    model.to(ranks.device)
    return [module for module in inner.modules() if isinstance(module, LinearAllreduce)]


class Agreement:
    """Lets all ranks give up a pack when one runs out of memory, before any waits in an all-reduce.

    Each rank reports on the host before every all-reduce, and once more at the end or on failure. The first
    failure ends the reports for all.
    """

    def __init__(self, ranks: Ranks, reducers: list[nn.Module]) -> None:
        self._ranks, self._heard = ranks, False
        for module in reducers:
            module.register_forward_pre_hook(self._before_reducing)

    @torch.compiler.disable
    def _before_reducing(self, module: Any, inputs: tuple[Tensor, ...]) -> None:
        inputs[0].new_empty(*inputs[0].shape[:-1], len(module.weight))  # leaves room for the product in the cache
        if failure := self._report(""):
            self._heard = True
            raise torch.OutOfMemoryError(failure)

    def settle(self, failure: str) -> str:
        """The failure of any rank in the run that has just ended."""
        heard, self._heard = self._heard, False
        return failure if heard else self._report(failure)

    def _report(self, failure: str) -> str:
        return max(self._ranks.gather(failure))

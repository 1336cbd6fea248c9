"""`torch.compile` for functions that meet packs of every size."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental import _config as shapes

from kdhpc.model.memory import is_out_of_memory
from kdhpc.progress import say

MOST_GRAPHS = 64  # kernels x layer types x with and without gradients x teacher and student


def compiled(function: Callable[..., Any], fullgraph: bool = False) -> Callable[..., Any]:
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, MOST_GRAPHS)
    torch._dynamo.config.specialize_float = True  # scales and soft-caps are constants, as FlexAttention needs them
    shapes.use_duck_shape = False  # or sizes that are equal by chance in the first pack are compiled as always equal
    return torch.compile(function, dynamic=True, fullgraph=fullgraph)


def with_fixed_width(rows: torch.Tensor) -> torch.Tensor:
    """Compiles their width in. Unless Triton knows that rows begin aligned, it loads 2 bytes at a time and not 16."""
    if torch.compiler.is_compiling():
        torch._dynamo.mark_static(rows, 1)
    return rows


def first_line(error: Exception) -> str:
    words = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__} ({words[:200]})"


class Compiler:
    """Compiles functions as packs need them. A failure of the compiler costs speed, never the run."""

    def __init__(self, what: str = "Layers") -> None:
        self._what = what
        self._graphs: dict[Callable[..., Any], Callable[..., Any]] = {}
        self._failed = False

    def fastest(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        """A function that takes the same way when it is called again, as checkpointing needs."""
        if self._failed:
            return forward
        if forward not in self._graphs:
            self._graphs[forward] = compiled(forward)
        chosen = self._graphs[forward]

        def run(*args: Any, **kwargs: Any) -> Any:
            nonlocal chosen
            try:
                return chosen(*args, **kwargs)
            except torch._dynamo.exc.TorchDynamoException as error:
                if is_out_of_memory(error):
                    raise
                say(f"{self._what} run uncompiled from here on: the compiler raised {first_line(error)}.")
            self._failed, chosen = True, forward
            return forward(*args, **kwargs)

        return run

"""`torch.compile` for functions that meet packs of every size, and the check of each graph that it makes.

No graph is trusted. Whenever a call has compiled a new one, its results are compared with the uncompiled function's on
the same inputs, gradients included. How far they may differ is measured too: it is a few times what rounding the
inputs does to the uncompiled results.
"""

import traceback
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from kdhpc.devices import fast_paths
from kdhpc.model.memory import is_out_of_memory
from kdhpc.patches.torch import configure_compiler, traced_graphs
from kdhpc.progress import fall_back, log_error

CHECKED_ROWS = 128
Results = Mapping[str, Tensor]


def compiled(function: Callable[..., Any], fullgraph: bool = False) -> Callable[..., Any]:
    configure_compiler()
    return torch.compile(function, dynamic=True, fullgraph=fullgraph)


def compiler_is_on() -> bool:
    """Variables such as TORCHDYNAMO_DISABLE make `torch.compile` hand back the function as it is."""
    return compiled(lambda: torch.compiler.is_compiling())()


class CompiledRows:
    """A function of a chunk's logits, row by row: compiled where that is allowed, and for as long as it is right."""

    def __init__(self, what: str, function: Callable[..., Any], device: torch.device) -> None:
        self._what, self._plain, self._checked = what, function, False
        self._fast = compiled(function) if "compile" in fast_paths(device.type == "cuda") else None

    @property
    def is_compiled(self) -> bool:
        return self._fast is not None

    def __call__(self, logits: Tensor, use: Callable[[Callable[..., Any], Tensor, slice], Results]) -> Results:
        """`use(function, logits, rows)` gives the results for some of the rows, from those rows of the logits."""
        if self._fast is not None and len(logits) > 1:  # one row would be a graph of its own
            graphs, some = traced_graphs(), slice(-CHECKED_ROWS, None)
            checked, self._checked = self._checked, False  # should memory run out, the next call checks
            try:
                results = use(self._fast, logits, slice(None))
            except Exception as error:
                fault: str | None = fault_of(error)
            else:
                fault = None
                if not checked or traced_graphs() > graphs:
                    exact, rounded = (use(self._plain, each, some) for each in (logits[some].float(), logits[some]))
                    actual = {name: values[some] for name, values in results.items()}
                    fault = disagreement(actual, exact, rounded, logits.dtype, floor=1e-4)
                if not fault:
                    self._checked = True
                    return results
            self._fast = None
            fall_back(f"{self._what} run uncompiled from here on: {fault}.")
        return use(self._plain, logits, slice(None))


def disagreement(
    actual: Results, expected: Results, rounded: Results, dtype: torch.dtype, floor: float = 0
) -> str | None:
    """Which result is further from `expected` than rounding explains, if any. `rounded` shows what rounding does."""
    slack = 4 * torch.finfo(dtype).eps + 1e-4
    for name, wanted in expected.items():
        if name not in actual:
            return f"{name} is missing"
        finite = wanted.isfinite()
        error, noise, size = torch.stack(
            [(other - wanted.float()).where(finite, 0).norm() for other in (actual[name], rounded[name], 0)]
        ).tolist()
        if not error <= 4 * noise + slack * size + floor:
            return f"{name} differs from the uncompiled one by {error / max(size, 1e-30):.1e}"
    return None


def relative_error(actual: Tensor, expected: Tensor) -> float:
    return ((actual.float() - expected.float()).norm() / expected.float().norm().clamp(min=1e-30)).item()


def fault_of(error: Exception) -> str:
    """For a fall-back's message, with the whole traceback left in the log. Running out of memory is no such fault."""
    if is_out_of_memory(error):
        raise error
    log_error("".join(traceback.format_exception(error)))
    return f"it raised {first_line(error)}"


def first_line(error: BaseException) -> str:
    """Of the cause, which the compiler wraps in errors that only say that it failed."""
    while (inner := getattr(error, "inner_exception", None)) is not None:
        error = inner
    words = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__} ({words[:200]})"

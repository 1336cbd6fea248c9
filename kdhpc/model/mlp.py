"""An MLP takes each node alone. So it can skip the nodes that nothing reads, and take the others in pieces."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from kdhpc.model.structure import first_tensor, with_first_tensor


def stock_forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return type(module).forward(module, *args, **kwargs)


class MlpForward:
    """Stands in for an MLP's forward. One object serves all layers: compiled ones recognise it by identity."""

    module: nn.Module
    rows: Tensor | None  # the distinct nodes to compute; the others get zeros
    most_tokens: int | None  # in one piece. Experts work on several copies of each token, which fill the memory.
    of_piece: Callable[..., Any]  # `stock_forward`, perhaps compiled

    def __call__(self, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        taken = hidden if self.rows is None else hidden.index_select(-2, self.rows)
        if self.most_tokens is None:
            output = stock_forward(self.module, taken, *args, **kwargs)
        else:
            output = self._in_pieces(taken, self.most_tokens, args, kwargs)
        if self.rows is None:
            return output
        computed = first_tensor(output)
        whole = computed.new_zeros(*computed.shape[:-2], hidden.shape[-2], computed.shape[-1])
        return with_first_tensor(output, whole.index_copy(-2, self.rows, computed))

    @torch.compiler.disable  # a graph would fix the number of pieces
    def _in_pieces(self, hidden: Tensor, most_tokens: int, args: tuple, kwargs: dict) -> Any:
        pieces = hidden.tensor_split(-(-hidden.shape[-2] // most_tokens), dim=-2)
        # Detached, a piece is no view, whose base's size a graph would depend on.
        outputs = [self.of_piece(self.module, piece.detach(), *args, **kwargs) for piece in pieces]
        if len(outputs) == 1:
            return outputs[0]
        return with_first_tensor(outputs[0], torch.cat([first_tensor(output) for output in outputs], dim=-2))

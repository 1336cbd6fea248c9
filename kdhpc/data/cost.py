"""What a forward pass costs, in units of one token's work in the linear layers."""

from typing import Any, NamedTuple

import numpy as np

from kdhpc.data.tree import Tree


class CostModel(NamedTuple):
    """Its methods take numbers, or arrays of them."""

    pair: float  # of attention between one query and one key
    target: float = 0.0  # of the head on one target

    def of(self, nodes: Any, pairs: Any, targets: Any = 0) -> Any:
        return nodes + self.pair * pairs + self.target * targets

    def of_prefix(self, length: Any) -> Any:
        return self.of(length, length * (length - 1) / 2)

    def of_nodes(self, depth: np.ndarray, targets: int = 0) -> float:
        return self.of(len(depth), int(depth.sum(dtype=np.int64)), targets)

    def of_tree(self, tree: Tree) -> float:
        return self.of_nodes(tree.depth, int(np.count_nonzero(tree.kinds)))

"""Reads a finished cache by row of its corpus."""

from functools import cache

import torch
from torch import Tensor

from kdhpc.cache import entries
from kdhpc.cache import format as names
from kdhpc.cache.entries import Sparse
from kdhpc.cache.folder import CacheFolder
from kdhpc.cache.tensors import as_tensor, from_int8
from kdhpc.errors import KdhpcError
from kdhpc.model.head import Head
from kdhpc.spec.cache import Contents

__all__ = ["Cache", "Sparse"]

EVERY = slice(None)


@cache
def _narrowed(contents: Contents, top_k: int | None, min_p: float | None) -> Contents:
    return contents.model_copy(update={"top_k": top_k or contents.top_k, "min_p": max(min_p or 0, contents.min_p)})


class Cache(CacheFolder):
    """What it returns is the caller's own, and holds no file open."""

    def require_temperature(self, temperature: float) -> None:
        if not temperature > 0:
            raise KdhpcError(f"A temperature must be above 0, and {temperature} is not.")
        if not self.has_entries or (self.normalised and temperature not in self.contents.temperatures):
            names.require_contents(self.folder, Contents(temperatures=(temperature,)), "This reader")

    def sparse(
        self,
        row: int,
        temperature: float = 1.0,
        top_k: int | None = None,
        min_p: float | None = None,
        targets: slice = EVERY,
    ) -> Sparse:
        """The distribution for each target. `top_k` and `min_p` move entries to the tail."""
        self.require_temperature(temperature)
        wanted = _narrowed(self.contents, min(top_k or self.contents.top_k, self.contents.top_k), min_p)
        with self.conversation(row) as (part, stored, position):
            arrays = {name: part.read(position, name) for name in entries.NAMES}
        sparse = entries.read_sparse(arrays, stored, wanted, temperature, targets)
        if not self.normalised and wanted != self.contents:
            return Sparse(sparse.ids, sparse.logprobs.log_softmax(1), torch.full_like(sparse.tail, -torch.inf))
        return sparse

    def last_hidden(self, row: int) -> Tensor:
        """[targets, hidden]: after the final norm, at the node that predicts each target."""
        return self.states(row, names.LAST, "supervised")

    def layer(self, row: int, layer: int) -> Tensor:
        """[targets, hidden]: a decoder layer's output at the node that predicts each target."""
        return self.states(row, layer, "supervised")

    def states(self, row: int, layer: int | str, positions: str) -> Tensor:
        """A layer's or the `last` states, for each target or, with `all` positions, for each node."""
        held = self.contents.last_hidden if layer == names.LAST else layer in self.contents.layers
        if not held or (positions == "all" and self.contents.positions != "all"):
            asked = {"last_hidden": True} if layer == names.LAST else {"layers": [layer]}
            needs = Contents.model_validate(asked | {"positions": positions})
            names.require_contents(self.folder, needs, "This reader", entries=False)
        name = layer if isinstance(layer, str) else names.layer_name(layer)
        with self.conversation(row) as (part, stored, position):
            wanted = [name for name in (name, names.scales_name(name)) if name in part.names]
            if stored.positions == positions:
                arrays = [part.read(position, name, own=True) for name in wanted]
            else:
                tree = self.corpus.tree(row)
                arrays = [part.read(position, name).take(tree.parents()[tree.targets], 0) for name in wanted]
        return as_tensor(arrays[0]) if len(arrays) == 1 else from_int8(*map(as_tensor, arrays))

    def head(self) -> Head:
        if not self.has_head:
            names.require_contents(self.folder, Contents(last_hidden=True), "This reader", entries=False)
        with self.watching(names.HEAD):
            part = names.open_listed(self.folder / names.PARTS / names.HEAD, self.manifest)
            tensors = {name: as_tensor(part.read(0, name, own=True)) for name in part.names}
        return Head(tensors["weight"], tensors.get("bias"), part.facts["scale"], part.facts["softcap"])

    def arrays(self, row: int) -> dict[str, Tensor]:
        """All that is stored for a conversation, as it is stored."""
        with self.conversation(row) as (part, _, position):
            return {name: as_tensor(part.read(position, name, own=True)) for name in part.names}

"""Reads a finished cache by row of its corpus."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np
import torch
import xxhash
from torch import Tensor

from kdhpc.cache import entries
from kdhpc.cache import format as names
from kdhpc.cache.entries import Sparse
from kdhpc.cache.part import DamagedPart, Part
from kdhpc.cache.tensors import as_tensor, from_int8
from kdhpc.data.corpus import Corpus
from kdhpc.errors import KdhpcError
from kdhpc.model.head import Head
from kdhpc.spec.cache import Contents

__all__ = ["Cache", "Sparse"]

OPEN_FILES = 32
EVERY = slice(None)


@cache
def _narrowed(contents: Contents, top_k: int | None, min_p: float | None) -> Contents:
    return contents.model_copy(update={"top_k": top_k or contents.top_k, "min_p": max(min_p or 0, contents.min_p)})


class Cache:
    """Safe in threads and in forked or spawned workers. What it returns is the caller's own, and holds no file open."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        self.manifest = names.read_cache_manifest(self.folder)
        self.contents = Contents.model_validate(self.manifest["contents"])
        self.normalised: bool = self.manifest["normalised"]  # if not, the entries alone sum to 1
        self.has_entries: bool = self.manifest["entries"]
        self.corpus = Corpus(self.folder / names.CORPUS)
        self._index = np.frombuffer(self._checked(names.INDEX_FILE), names.INDEX)
        self._checked(f"{names.CORPUS}/rows.bin")
        self._names = list(self.manifest["parts"])
        self._parts: dict[str, tuple[Part, Contents]] = {}
        self._open: OrderedDict[str, Part] = OrderedDict()

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return type(self), (self.folder,)

    def sparse(
        self,
        row: int,
        temperature: float = 1.0,
        top_k: int | None = None,
        min_p: float | None = None,
        targets: slice = EVERY,
    ) -> Sparse:
        """The distribution for each target. `top_k` and `min_p` move entries to the tail."""
        if not self.has_entries or (self.normalised and temperature not in self.contents.temperatures):
            names.require_contents(self.folder, Contents(temperatures=(temperature,)), "This reader")
        wanted = _narrowed(self.contents, min(top_k or self.contents.top_k, self.contents.top_k), min_p)
        with self._conversation(row) as (part, stored, position):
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
        with self._conversation(row) as (part, stored, position):
            wanted = [name for name in (name, names.scales_name(name)) if name in part.names]
            if stored.positions == positions:
                arrays = [_own(part, position, name) for name in wanted]
            else:
                tree = self.corpus.tree(row)
                arrays = [part.read(position, name).take(tree.parents()[tree.targets], 0) for name in wanted]
        return as_tensor(arrays[0]) if len(arrays) == 1 else from_int8(*map(as_tensor, arrays))

    def head(self) -> Head:
        if names.HEAD not in self._names:
            names.require_contents(self.folder, Contents(last_hidden=True), "This reader", entries=False)
        with self._watching(names.HEAD):
            part = Part(self.folder / names.PARTS / names.HEAD)
            tensors = {name: as_tensor(_own(part, 0, name)) for name in part.names}
        return Head(tensors["weight"], tensors.get("bias"), part.facts["scale"], part.facts["softcap"])

    def arrays(self, row: int) -> dict[str, Tensor]:
        """All that is stored for a conversation, as it is stored."""
        with self._conversation(row) as (part, _, position):
            return {name: as_tensor(_own(part, position, name)) for name in part.names}

    @contextmanager
    def _conversation(self, row: int) -> Iterator[tuple[Part, Contents, int]]:
        number, position = self._index[row].item()
        if number < 0:
            raise KdhpcError(f"Row {row} of the cache in {self.folder} has no targets.")
        name = self._names[number]
        with self._watching(name):
            if name not in self._parts:
                part = Part(self.folder / names.PARTS / name)
                self._parts[name] = part, Contents.model_validate(part.facts["contents"])
            part, stored = self._parts[name]
            part.mapped()
            if position >= len(part) or part.digests[position] != self.corpus.rows["digest"][row]:
                raise DamagedPart(part.path, f"it was made for other tokens than those of row {row}")
            yield part, stored, position
            self._open.pop(name, None)
            self._open[name] = part
            while len(self._open) > OPEN_FILES:
                self._open.popitem(last=False)[1].close()

    @contextmanager
    def _watching(self, name: str) -> Iterator[None]:
        try:
            yield
        except (DamagedPart, FileNotFoundError) as error:
            reason = str(error) if isinstance(error, DamagedPart) else f"{error.filename} is missing."
            raise KdhpcError(f"{reason} {names.mark_damaged(self.folder, name, reason)}") from None

    def _checked(self, name: str) -> bytes:
        with self._watching(name):
            data = (self.folder / name).read_bytes()
            if xxhash.xxh3_128_hexdigest(data) != self.manifest["files"][name]:
                raise DamagedPart(self.folder / name, "it does not match the manifest")
        return data


def _own(part: Part, position: int, name: str) -> np.ndarray:
    """A writable array. A large one is not copied: it gets a copy-on-write map of its own, which needs no open file."""
    if part.bytes_of(position, name) < 1 << 18:
        return part.read(position, name).copy()
    return part.read(position, name, torch.from_file(str(part.path), False, part.size, dtype=torch.uint8).numpy())

"""Conversations with their cached targets, as packs."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from kdhpc.cache.reader import Cache
from kdhpc.cache.top_k import Sparse
from kdhpc.data.corpus import Corpus
from kdhpc.data.packing import CostModel, Pack, Tree, share_trees
from kdhpc.model.head import Head
from kdhpc.model.mesh import Mesh, native_dtype
from kdhpc.model.packed import PackedModel
from kdhpc.spec.sections import Contents
from kdhpc.training.losses import Targets
from kdhpc.training.task import MicroBatch


@dataclass(frozen=True)
class Lesson:
    row: int
    tree: Tree
    kept: np.ndarray | None  # which of the row's targets a shorter `max_tokens` left

    def __len__(self) -> int:
        return len(self.tree)


class Lessons:
    """Reads what `needs` names; sparse targets only at `temperatures`. With no cache, the labels alone."""

    def __init__(
        self, corpus: Path, cache: Path | None, needs: Contents, temperatures: Sequence[float], max_tokens: int | None
    ) -> None:
        self.corpus, self.cache = Corpus(corpus), None if cache is None else Cache(cache)
        self.needs, self.temperatures, self.max_tokens = needs, temperatures, max_tokens

    def lesson(self, row: int) -> Lesson:
        tree = self.corpus.tree(row)
        if self.max_tokens is None or self.corpus.rows["longest"][row] <= self.max_tokens:
            return Lesson(row, tree, None)
        return Lesson(row, *tree.cut(self.max_tokens))

    def _lessons(self, rows: Sequence[int]) -> tuple[list[Lesson], list[Tree]]:
        lessons = [lesson for lesson in map(self.lesson, rows) if len(lesson)]
        return lessons, [lesson.tree for lesson in lessons]

    def share(self, rows: Sequence[int], mesh: Mesh, cost: CostModel) -> list[Lesson]:
        """This rank's part of `rows`."""
        lessons, trees = self._lessons(rows)
        return [lessons[index] for index in share_trees(trees, mesh.size, cost)[mesh.rank]]

    def micro_batches(self, rows: Sequence[int], student: PackedModel, max_tokens: int) -> list[MicroBatch]:
        """This rank's packs of a training step, in which ranks wait for each other after each pack."""
        lessons, trees = self._lessons(rows)
        return [self.work([lessons[i] for i in pack], student) for pack in student.plan_step(trees, max_tokens)]

    def groups(self, lessons: Sequence[Lesson], student: PackedModel, tokens: int) -> list[list[Lesson]]:
        packs = student.split([lesson.tree for lesson in lessons], tokens) if lessons else []
        return [[lessons[index] for index in pack] for pack in packs]

    def work(self, lessons: list[Lesson], student: PackedModel) -> MicroBatch:
        pack = student.pack([lesson.tree for lesson in lessons])
        return MicroBatch.of_pack(lessons, pack, self._targets(lessons, pack), student)

    def _targets(self, lessons: list[Lesson], pack: Pack) -> Targets:
        targets, cache = Targets(torch.from_numpy(pack.labels).long()), self.cache
        if cache is None:
            return targets

        def kept(lesson: Lesson, stored: torch.Tensor) -> torch.Tensor:
            return stored if lesson.kept is None else stored[torch.from_numpy(lesson.kept)]

        targets.normalised = cache.normalised
        for temperature in self.temperatures:
            stored = [cache.sparse(one.row, temperature, self.needs.top_k, self.needs.min_p) for one in lessons]
            pieces = [[kept(one, tensor) for tensor in sparse] for one, sparse in zip(lessons, stored, strict=True)]
            targets.sparse[temperature] = _joined(pieces)
        if self.needs.last_hidden:
            targets.last_hidden = torch.cat([kept(one, cache.last_hidden(one.row)) for one in lessons])
        for layer in self.needs.layers:
            targets.layers[layer] = torch.cat([kept(one, cache.layer(one.row, layer)) for one in lessons])
        return targets

    def idle(self, student: PackedModel) -> MicroBatch:
        pack, states = student.idle_pack(), torch.empty(0, self.teacher_width)
        targets = Targets(torch.from_numpy(pack.labels), layers=dict.fromkeys(self.needs.layers, states))
        return MicroBatch.of_pack([], pack, targets, student)

    @property
    def teacher_width(self) -> int:
        return self.cache.manifest["hidden_size"] if self.cache and (self.needs.layers or self.needs.last_hidden) else 0

    def teacher_head(self, device: torch.device) -> Head | None:
        if self.cache is None or not self.needs.last_hidden:
            return None
        head = self.cache.head()
        # A device without bfloat16 would emulate it, many times more slowly.
        dtype = getattr(torch, native_dtype(device)) if head.weight.dtype == torch.bfloat16 else head.weight.dtype
        return head.map(lambda tensor: tensor.to(device, dtype))


def _joined(pieces: Sequence[Sequence[torch.Tensor]]) -> Sparse:
    """Conversations' top-k targets end to end, padded to the widest."""
    ids, logprobs, remaining = zip(*pieces, strict=True)
    width = max(each.shape[1] for each in ids)

    def padded(tensors: Sequence[torch.Tensor], fill: float) -> torch.Tensor:
        return torch.cat([torch.nn.functional.pad(each, (0, width - each.shape[1]), value=fill) for each in tensors])

    return Sparse(padded(ids, 0), padded(logprobs, -torch.inf), torch.cat(remaining))

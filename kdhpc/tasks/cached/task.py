"""Trains on the corpus's recorded answers, against their tokens and the teacher's cached targets."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from kdhpc.data.corpus import EVAL, TRAIN
from kdhpc.errors import KdhpcError
from kdhpc.model.mesh import Mesh
from kdhpc.progress import log
from kdhpc.training.arm import ArmSetup
from kdhpc.training.dataset import Lessons
from kdhpc.training.losses import Objective
from kdhpc.training.student import Student
from kdhpc.training.task import MicroBatch, Task


class CachedTask(Task):
    student: Student

    def __init__(self, setup: ArmSetup, mesh: Mesh) -> None:
        super().__init__(setup, mesh)
        arm = setup.arm
        cache = setup.cache if arm.reads_cache else None
        self.lessons = Lessons(setup.corpus, cache, setup.needs, arm.temperatures, arm.train.max_tokens)
        corpus = self.lessons.corpus
        self._rows = corpus.supervised_rows(TRAIN)
        if not len(self._rows):
            raise KdhpcError("The corpus has no training conversation with an answer to learn from.")
        if arm.train.max_tokens and mesh.is_first:
            self._count_cuts(arm.train.max_tokens)
        self.num_examples = len(self._rows)
        self.typical_tokens = int(min(np.median(corpus.rows["nodes"][self._rows]), arm.train.max_tokens or np.inf))
        self.student = Student(setup.student_folder, arm, corpus, mesh)
        self.objective = Objective(arm.loss, (self.student.sizes.hidden, self.lessons.teacher_width), mesh.device)
        self._teacher_head = self.lessons.teacher_head(mesh.device)
        self.reserved_bytes = self._teacher_head.weight.nbytes if self._teacher_head else 0

    def _count_cuts(self, max_tokens: int) -> None:
        corpus = self.lessons.corpus
        long = self._rows[corpus.rows["longest"][self._rows] > max_tokens]
        emptied = [row for row in long if not len(self.lessons.lesson(row))]
        if len(emptied) == len(self._rows):
            raise KdhpcError(f"train.max_tokens: no conversation has a supervised token within {max_tokens} tokens.")
        first = f", the first at {corpus.record(emptied[0]).get('source')}" if emptied else ""
        log(f"train.max_tokens cuts {len(long)} conversations, and leaves {len(emptied)} with no target{first}.")

    def micro_batches(self, ids: Sequence[int], step: int, max_tokens: int) -> list[MicroBatch]:
        return self.lessons.micro_batches(self._rows[ids].tolist(), self.student.packed, max_tokens)

    def held_out(self, step: int, max_tokens: int) -> Iterator[MicroBatch]:
        rows, packed = self.lessons.corpus.supervised_rows(EVAL).tolist(), self.student.packed
        for group in self.lessons.groups(self.lessons.share(rows, self.ranks, packed.sizes.cost), packed, max_tokens):
            yield self.lessons.work(group, packed)

    def split(self, examples: list[Any], max_tokens: int) -> list[MicroBatch]:
        groups = self.lessons.groups(examples, self.student.packed, max_tokens)
        return [self.lessons.work(group, self.student.packed) for group in groups]

    def idle(self, step: int) -> MicroBatch:
        return self.lessons.idle(self.student.packed)

    def losses(self, batch: MicroBatch) -> dict[str, torch.Tensor]:
        pack, targets = batch.inputs
        return self.objective(self.student.packed, pack, targets.to(self.ranks.device), self._teacher_head)

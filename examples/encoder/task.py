"""Trains the encoder to point where the teacher's embedding of the same text does."""

import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from safetensors.torch import save_file

from examples.encoder.model import WEIGHTS, Answers, Encoder
from examples.encoder.settings import EncoderSettings
from kdhpc.data.corpus import EVAL, TRAIN
from kdhpc.model.mesh import Mesh
from kdhpc.training.arm import ArmSetup
from kdhpc.training.task import MicroBatch, Task


class EncoderTask(Task):
    settings: EncoderSettings  # this annotation tells kdhpc how to read the arm's `options`

    def __init__(self, setup: ArmSetup, mesh: Mesh) -> None:
        super().__init__(setup, mesh)
        self.answers = Answers(setup.cache, self.settings.layer)
        self.rows = self.answers.corpus.supervised_rows(TRAIN)
        self.num_examples = len(self.rows)
        manifest = self.answers.cache.manifest
        self.encoder = Encoder(manifest["vocabulary_size"], self.settings.width, manifest["hidden_size"])

    def micro_batches(self, ids: Sequence[int], step: int, max_tokens: int) -> list[MicroBatch]:
        return list(self._own_share(self.rows[ids], max_tokens))

    def held_out(self, step: int, max_tokens: int) -> Iterator[MicroBatch]:
        return self._own_share(self.answers.corpus.supervised_rows(EVAL), max_tokens)

    def _own_share(self, rows: Sequence[int], max_tokens: int) -> Iterator[MicroBatch]:
        group, lengths = self.ranks.data_parallel, self.answers.corpus.rows["targets"]
        chosen, tokens = [], 0
        for row in rows[group.rank :: group.size]:
            if chosen and tokens + lengths[row] > max_tokens:
                yield self._micro_batch(chosen)
                chosen, tokens = [], 0
            chosen.append(row)
            tokens += lengths[row]
        if chosen:
            yield self._micro_batch(chosen)

    def _micro_batch(self, rows: list[int]) -> MicroBatch:
        texts, targets = self.answers.texts(rows), self.answers.targets(rows)
        return MicroBatch(examples=rows, tokens=sum(map(len, texts)), count=len(rows), inputs=(texts, targets))

    def losses(self, batch: MicroBatch) -> dict[str, torch.Tensor]:
        texts, targets = batch.inputs
        cosines = torch.cosine_similarity(self.encoder(texts), targets.to(self.ranks.device))
        return {"loss": (1 - cosines).sum()}

    def save(self, folder: Path, weights: dict[str, torch.Tensor]) -> None:
        save_file({name.removeprefix("encoder."): weight for name, weight in weights.items()}, folder / WEIGHTS)
        shutil.copytree(self.answers.corpus.folder / "tokenizer", folder / "tokenizer")

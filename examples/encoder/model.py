"""A static text encoder, and the teacher's embeddings that it learns.

The encoder is a bag of token embeddings and one linear layer. A conversation's text is what the assistant wrote, and
its target is the mean of a teacher layer's states over that text. Such means all point nearly the same way, so their
own mean is subtracted: otherwise a constant would score a cosine near 1.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from kdhpc.cache.reader import Cache
from kdhpc.data.corpus import TRAIN

WEIGHTS = "encoder.safetensors"
CENTRED_ON = 256  # training conversations


class Encoder(nn.Module):
    def __init__(self, vocabulary: int, width: int, teacher_width: int) -> None:
        super().__init__()
        self.bag = nn.EmbeddingBag(vocabulary, width, mode="mean")
        self.output = nn.Linear(width, teacher_width)
        nn.init.normal_(self.bag.weight, std=0.02)
        nn.init.zeros_(self.output.bias)

    @classmethod
    def load(cls, folder: Path) -> "Encoder":
        """From a saved arm's `model/`, which holds its tokenizer too."""
        weights = load_file(folder / WEIGHTS)
        encoder = cls(*weights["bag.weight"].shape, len(weights["output.bias"]))
        encoder.load_state_dict(weights)
        return encoder.eval()

    def forward(self, texts: Sequence[Sequence[int] | np.ndarray]) -> Tensor:
        """[texts, the teacher's width], from each text's token ids."""
        device = self.bag.weight.device
        tokens = torch.as_tensor(np.concatenate(texts), dtype=torch.long, device=device)
        starts = torch.as_tensor(np.cumsum([0, *map(len, texts[:-1])]), device=device)
        return self.output(self.bag(tokens, starts)).float()


class Answers:
    """The corpus's texts and their targets, by row."""

    def __init__(self, cache: Path, layer: int) -> None:
        self.cache, self.layer = Cache(cache), layer
        self.corpus = self.cache.corpus
        rows = self.corpus.supervised_rows(TRAIN)
        self._centre = self._means(rows[:: len(rows) // CENTRED_ON + 1]).mean(0)

    def texts(self, rows: Sequence[int]) -> list[np.ndarray]:
        return [tree.tokens[tree.targets] for tree in map(self.corpus.tree, rows)]

    def targets(self, rows: Sequence[int]) -> Tensor:
        return self._means(rows) - self._centre

    def _means(self, rows: Sequence[int]) -> Tensor:
        return torch.stack([self.cache.layer(row, self.layer).float().mean(0) for row in rows])

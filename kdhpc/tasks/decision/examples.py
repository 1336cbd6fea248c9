"""A corpus's decisions as one model reads them: in its own tokens, and never with a rationale."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kdhpc.data.corpus import Corpus
from kdhpc.data.dividing import share_by_cost
from kdhpc.data.rows import BadRow
from kdhpc.errors import KdhpcError
from kdhpc.model.ranks import Ranks
from kdhpc.tasks.decision.prompts import Prompt, Prompter
from kdhpc.tasks.decision.questions import Question


class Example(NamedTuple):
    row: int | None  # None for one that is made up
    type: str
    prompt: Prompt
    target: list[float]
    passes: int = 1


class Decisions(Corpus):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        if self.manifest.get("task") != "decision":
            raise KdhpcError(f"{folder} holds conversations. `task: decision` needs the cache of a decision job.")

    def in_split(self, split: int) -> np.ndarray:
        return np.flatnonzero(self.rows["split"] == split)

    def share(self, rows: Sequence[int] | np.ndarray, ranks: Ranks) -> list[int]:
        """This rank's part of `rows`. A record's size stands for its tokens, so that no rank reads another's."""
        return [int(rows[i]) for i in share_by_cost(self.rows["record_bytes"][rows].tolist(), ranks.size)[ranks.rank]]

    def example(self, row: int, prompter: Prompter, passes: int = 1) -> Example:
        record = self.record(row)
        question = Question(*record["question"])
        try:
            return Example(row, question.type, prompter(question), record["target"], passes)
        except BadRow as error:
            raise KdhpcError(f"{record['source']}: {error}.") from None

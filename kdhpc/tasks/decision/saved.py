"""Probabilities for new questions, from a saved arm."""

import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from kdhpc.data.readers import RawRow
from kdhpc.data.rows import BadRow, Fields, shown
from kdhpc.errors import KdhpcError
from kdhpc.model.config import saved_dtype
from kdhpc.model.mesh import Mesh
from kdhpc.spec.decision import MOST_PASSES
from kdhpc.spec.sections import ModelSettings
from kdhpc.tasks.decision.decider import FILE, Decider
from kdhpc.tasks.decision.questions import Prompt, read_id, read_question

ROWS_AT_ONCE = 1024
Answer = dict[str, Any]


class SavedDecider:
    """Call it with rows like those that it was trained on. Their answers and rationales are not read."""

    def __init__(self, decider: Decider) -> None:
        self._decider = decider

    def __call__(
        self,
        rows: Iterable[Mapping[str, Any]],
        passes: int | None = None,
        fields: Mapping[str, str | None] | None = None,
    ) -> list[Answer]:
        """For each row: its `id` or None, the likeliest `answer`, and `probabilities` by label.

        `passes` is K, by default the largest that it was trained with. `fields` is as `data.fields` in a job file.
        """

        def raw(number: int, row: Any) -> RawRow:
            value = dict(row) if isinstance(row, Mapping) else BadRow(f"give a list of mappings, not of {shown(row)}")
            return RawRow(f"row {number}", value, 0, 0)

        return list(self.stream((raw(number, row) for number, row in enumerate(rows)), passes, fields or {}))

    def stream(self, rows: Iterator[RawRow], passes: int | None, fields: Mapping[str, str | None]) -> Iterator[Answer]:
        additions = self._decider.additions
        passes = additions.passes if passes is None else passes
        if passes not in range(1, MOST_PASSES + 1 if additions.think else 2):
            allowed = f"from 1 to {MOST_PASSES}" if additions.think else "1, as this model was trained without `think`"
            raise KdhpcError(f"The number of passes must be {allowed}, not {passes}.")
        while some := [self._read(row, fields) for row in islice(rows, ROWS_AT_ONCE)]:
            found = self._decider.log_probabilities([prompt for _, _, prompt in some], [passes])
            for (name, labels, _), logs in zip(some, found, strict=True):
                probabilities = dict(zip(labels, logs[passes].exp().tolist(), strict=True))
                yield {"id": name, "answer": labels[logs[passes].argmax()], "probabilities": probabilities}

    def _read(self, row: RawRow, names: Mapping[str, str | None]) -> tuple[str | None, list[str], Prompt]:
        try:
            fields = Fields(row.parse(), names)
            question = read_question(fields)
            if not self._decider.fits(prompt := self._decider.prompter(question)):
                length, context = prompt.length(self._decider.additions.slots), self._decider.packed.sizes.context
                raise BadRow(f"the question has {length:,} tokens with its slots, and the model reads {context:,}")
        except BadRow as error:
            raise KdhpcError(f"{row.place}: {error}.") from None
        return read_id(fields), question.labels, prompt


def open_decider(
    model: str | os.PathLike[str],
    *,
    device: str | None = None,
    dtype: str | None = None,
    trust_remote_code: bool = False,
) -> SavedDecider:
    """Opens a decision arm's `model` or `best` folder: by default on the GPU if there is one, in its saved type."""
    folder = Path(model).expanduser()
    if not (folder / FILE).is_file():
        raise KdhpcError(f"{folder} is no saved decision arm: it has no {FILE}. Those are in OUTPUT/arms/NAME/model.")
    if (dtype := dtype or saved_dtype(folder)) not in ("bfloat16", "float16", "float32"):
        raise KdhpcError(f"The type must be bfloat16, float16 or float32, not '{dtype}'.")
    mesh = Mesh(device=torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu")))
    settings = ModelSettings(model=str(folder), trust_remote_code=trust_remote_code)
    return SavedDecider(Decider.load(folder, settings, getattr(torch, str(dtype)), mesh))

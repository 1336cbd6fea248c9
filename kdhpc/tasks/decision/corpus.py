"""Rows as the entries of a corpus of decisions.

A row's tree is what the teacher reads, rationale and all, and has targets only if there is a rationale. Its record
has the question and the gold answer, and no rationale: that is all that students read.

A corpus's decisions as one model reads them: in its own tokens, and never with a rationale.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kdhpc.data.corpus import Corpus
from kdhpc.data.filtering import Converted
from kdhpc.data.packing import share_by_cost
from kdhpc.data.rows import BadRow, Dropped, Fields, as_name
from kdhpc.data.tokenizer import load_tokenizer
from kdhpc.errors import KdhpcError
from kdhpc.files import key_of
from kdhpc.model.mesh import Mesh
from kdhpc.progress import log
from kdhpc.spec.sections import DataSettings
from kdhpc.tasks.decision.questions import (
    Prompt,
    Prompter,
    Question,
    is_nested,
    read_id,
    read_question,
    read_rationale,
    read_target,
)

TOO_LONG = "longer than max_tokens"
RATIONALE_LEFT_OUT = "the rationale does not fit into max_tokens, so the teacher does not read the decision"


class RowConverter:
    def __init__(self, settings: DataSettings, tokenizer_folder: Path, trust_remote_code: bool) -> None:
        self.settings = settings
        self.tokenizer = load_tokenizer(tokenizer_folder, trust_remote_code)
        self.prompter = Prompter(self.tokenizer)

    def __call__(self, fields: Fields) -> Converted:
        question, rationale, name = read_question(fields), read_rationale(fields), read_id(fields)
        target = read_target(fields, question)
        # A question that is cut is another question, and a rationale that is cut has lost its conclusion.
        prompt = self.prompter(question, rationale, self.settings.max_tokens)
        if cut := bool(rationale) and prompt.length() > self.settings.max_tokens:
            prompt = self.prompter(question, most=self.settings.max_tokens)
        if prompt.length() > self.settings.max_tokens:
            raise Dropped(TOO_LONG)
        groups = [fields["group_id"], fields["case_id"], key_of(question.state, question.text)]
        return Converted(
            prompt.tree(label=self.prompter.yes if rationale and not cut else None),
            identity=key_of(question, target, rationale, is_nested(fields) and name),
            prompt=as_name(next(group for group in groups if group is not None)),
            record={"question": question, "target": target} | ({"id": name} if name else {}),
            notes=[RATIONALE_LEFT_OUT] * cut,
            cut=cut,
            other_prompts=groups[-1:],
        )

    def finish(self, statistics: dict[str, Any]) -> dict[str, Any]:
        decisions = statistics["train"] + statistics["eval"]
        taught = decisions - statistics["prompt_only"]
        hint = "" if taught else " If the data has rationales, name their column in `data.fields`."
        log(f"{taught:,} of {decisions:,} decisions have a rationale for a teacher.{hint}")
        return {"task": "decision"}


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

    def share(self, rows: Sequence[int] | np.ndarray, mesh: Mesh) -> list[int]:
        """This rank's part of `rows`. A record's size stands for its tokens, so that no rank reads another's."""
        return [int(rows[i]) for i in share_by_cost(self.rows["record_bytes"][rows].tolist(), mesh.size)[mesh.rank]]

    def example(self, row: int, prompter: Prompter, passes: int = 1) -> Example:
        record = self.record(row)
        question = Question(*record["question"])
        try:
            return Example(row, question.type, prompter(question), record["target"], passes)
        except BadRow as error:
            raise KdhpcError(f"{record['source']}: {error}.") from None

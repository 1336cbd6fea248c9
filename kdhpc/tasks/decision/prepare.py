"""Data files to a corpus of decisions.

A row's tree is what the teacher reads, rationale and all, and has targets only if there is a rationale. Its record
has the question and the gold answer, and no rationale: that is all that students read.
"""

import os
from pathlib import Path

from kdhpc.data.build import build_corpus
from kdhpc.data.corpus import Entry, write_manifest
from kdhpc.data.encoder import load_tokenizer
from kdhpc.data.intake import Converted
from kdhpc.data.layouts import Fields
from kdhpc.data.rows import Dropped, as_name
from kdhpc.data.sample import sample_corpus
from kdhpc.files import key_of, new_folder
from kdhpc.progress import say
from kdhpc.spec.data import DataSettings
from kdhpc.tasks.decision.prompts import Prompter
from kdhpc.tasks.decision.questions import is_nested, read_id, read_question, read_rationale, read_target

TOO_LONG = "longer than max_tokens"
RATIONALE_LEFT_OUT = "the rationale does not fit into max_tokens, so the teacher does not read the decision"


class RowConverter:
    def __init__(self, settings: DataSettings, tokenizer_folder: Path, trust_remote_code: bool) -> None:
        self.settings = settings
        self.prompter = Prompter(load_tokenizer(tokenizer_folder, trust_remote_code))

    def __call__(self, fields: Fields) -> Converted:
        question, rationale, name = read_question(fields), read_rationale(fields), read_id(fields)
        target = read_target(fields, question)
        # A question that is cut is another question, and a rationale that is cut has lost its conclusion.
        prompt = self.prompter(question, rationale)
        if cut := bool(rationale) and prompt.length() > self.settings.max_tokens:
            prompt = self.prompter(question)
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
        )


def prepare(
    settings: DataSettings,
    tokenizer_folder: Path,
    destination: Path,
    *,
    trust_remote_code: bool = False,
    workers: int | None = None,
) -> None:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # each core has a process
    converter = RowConverter(settings, tokenizer_folder, trust_remote_code)
    with new_folder(destination) as folder:
        statistics = build_corpus(folder, settings, converter, workers)
        decisions = statistics["train"] + statistics["eval"]
        taught = decisions - statistics["prompt_only"]
        hint = "" if taught else " If the data has rationales, name their column in `data.fields`."
        say(f"{taught:,} of {decisions:,} decisions have a rationale for a teacher.{hint}")
        converter.prompter.tokenizer.save_pretrained(folder / "tokenizer")
        write_manifest(
            folder,
            task="decision",
            settings=settings.model_dump(mode="json"),
            vocabulary_size=len(converter.prompter.tokenizer),
            statistics=statistics,
        )


def sample_entries(
    settings: DataSettings, tokenizer_folder: Path, rows: int, *, trust_remote_code: bool = False
) -> tuple[list[Entry], int, Entry]:
    return sample_corpus(settings, RowConverter(settings, tokenizer_folder, trust_remote_code), rows)

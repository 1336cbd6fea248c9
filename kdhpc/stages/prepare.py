"""Data files to a corpus."""

import os
from pathlib import Path

from kdhpc.data.build import build_corpus
from kdhpc.data.corpus import Entry, write_manifest
from kdhpc.data.sample import sample_corpus
from kdhpc.data.tokenise import RowTokeniser
from kdhpc.files import new_folder
from kdhpc.progress import say
from kdhpc.spec.data import DataSettings


def prepare(
    settings: DataSettings,
    tokenizer_folder: Path,
    destination: Path,
    *,
    trust_remote_code: bool = False,
    workers: int | None = None,
) -> None:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # each core has a process, and threads do not survive a fork
    tokeniser = RowTokeniser(settings, tokenizer_folder, trust_remote_code)
    with new_folder(destination) as folder:
        statistics = build_corpus(folder, settings, tokeniser, workers)
        if not statistics["supervised_tokens"]:
            say("Every row holds only a prompt. If the data has answers, name their column in `data.fields`.")
        if tokeniser.template and not tokeniser.template.habits.ends_turns:
            say("The chat template ends turns with no token of their own, so a student will not learn to stop.")
        tokeniser.tokenizer.chat_template = tokeniser.template_text
        tokeniser.tokenizer.save_pretrained(folder / "tokenizer")
        write_manifest(
            folder,
            settings=settings.model_dump(mode="json"),
            template=tokeniser.template_text,
            template_args=settings.template_args,
            stop_tokens=tokeniser.stop_tokens,
            vocabulary_size=tokeniser.vocabulary_size,
            statistics=statistics,
        )


def sample_entries(
    settings: DataSettings, tokenizer_folder: Path, rows: int, *, trust_remote_code: bool = False
) -> tuple[list[Entry], int, Entry]:
    """About `rows` entries, an estimate of the corpus's rows, and its longest entry. Nothing is written."""
    return sample_corpus(settings, RowTokeniser(settings, tokenizer_folder, trust_remote_code), rows)

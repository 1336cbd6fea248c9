"""Data files to a corpus."""

import os
from pathlib import Path
from typing import Any, Protocol

from kdhpc.data.build import build_corpus
from kdhpc.data.corpus import Corpus, write_manifest
from kdhpc.data.filtering import Converted, HeldOut
from kdhpc.data.rows import Fields
from kdhpc.files import new_folder
from kdhpc.plugins import load_plugin
from kdhpc.spec.sections import DataSettings
from kdhpc.training.arm import CONVERTERS


class Converter(Protocol):
    """What a task's rows mean."""

    tokenizer: Any  # as the corpus stores it

    def __call__(self, fields: Fields) -> Converted: ...

    def finish(self, statistics: dict[str, Any]) -> dict[str, Any]:
        """Tells the user what is odd about the corpus, and returns the task's own facts for its manifest."""


def converter_for(
    settings: DataSettings, tokenizer_folder: Path, task: str = "chat", trust_remote_code: bool = False
) -> Converter:
    return load_plugin(CONVERTERS[task])(settings, tokenizer_folder, trust_remote_code)


def prepare(
    settings: DataSettings,
    tokenizer_folder: Path,
    destination: Path,
    *,
    task: str = "chat",
    trust_remote_code: bool = False,
    workers: int | None = None,
    held_out: Path | None = None,
) -> None:
    """`held_out` is the job's corpus, where this one is an arm's own: its eval rows are kept out of training."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # each core has a process, and threads do not survive a fork
    converter = converter_for(settings, tokenizer_folder, task, trust_remote_code)
    others = HeldOut.of_corpus(Corpus(held_out), settings.group_by) if held_out else None
    with new_folder(destination) as folder:
        statistics = build_corpus(folder, settings, converter, workers, others)
        facts = converter.finish(statistics) | {"vocabulary_size": len(converter.tokenizer), "statistics": statistics}
        converter.tokenizer.save_pretrained(folder / "tokenizer")
        write_manifest(folder, settings=settings.model_dump(mode="json"), **facts)

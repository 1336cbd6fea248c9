"""What a run's models and data are: hub revisions and digests, worked out once and remembered."""

import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from kdhpc.errors import KdhpcError
from kdhpc.files import file_digest, key_of, read_json, write_json
from kdhpc.model.config import read_config
from kdhpc.plugins import plugin_source
from kdhpc.spec.data import DataSettings
from kdhpc.spec.models import ModelSettings

TOKENIZER_FILES = (
    "*token*",
    "vocab.*",
    "merges.txt",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
    "generation_config.json",
)
WEIGHT_FILES = ("*.safetensors", "*.safetensors.index.json", "config.json", "*.py")
SMALL_FILES = ("*.json", "*.py", "*.jinja", *TOKENIZER_FILES)
QUICKLY_READ = 1 << 30  # bytes


def _label(settings: DataSettings) -> str:
    return f"{settings.path[0].path} ({key_of(settings.model_dump(mode='json'))})"


class Inputs:
    """Each answer is pinned when first given. A frozen run carries its pins, so that all its jobs agree on keys."""

    def __init__(self, memory: Path, pins: dict[str, Any] | None = None) -> None:
        self._memory = memory
        self.pins = pins or {}
        self.reads_weights = True  # if not, weights and large data that were never read count as new ones

    def afresh(self) -> "Inputs":
        """The same locations, with their contents looked at again."""
        return Inputs(self._memory, {label: pin for label, pin in self.pins.items() if label.startswith("place")})

    def place(self, path: str) -> Path:
        """Where a path leads now. It may pass through another run's links, which move."""
        return Path(self._pin(f"place of {path}", lambda: str(Path(path).expanduser().resolve())))

    def model_folder(self, model: ModelSettings) -> Path:
        """A local folder with the model's config and tokenizer. Weights from the hub are there after `fetch`."""
        assert model.model is not None
        if (local := Path(model.model).expanduser()).is_dir():
            if not (local / "config.json").is_file():
                raise KdhpcError(f"{local} is not a model folder: it has no config.json.")
            return self.place(model.model)
        return Path(self._pin(f"place of {model.model}@{model.revision}", lambda: self._download(model, SMALL_FILES)))

    def revision(self, model: ModelSettings) -> str | None:
        return None if Path(str(model.model)).expanduser().is_dir() else self.model_folder(model).name

    def fetch(self, model: ModelSettings) -> None:
        if revision := self.revision(model):
            self._download(model.model_copy(update={"revision": revision}), WEIGHT_FILES)
        if not any(self.model_folder(model).glob("*.safetensors")):
            raise KdhpcError(f"{model.model} has no weights in .safetensors files. Save it with `save_pretrained`.")

    def weights(self, model: ModelSettings) -> str:
        return self.revision(model) or self._folder_digest("weights", model, WEIGHT_FILES)

    def tokenizer(self, model: ModelSettings) -> str:
        """With the end token of the model's config, which ends turns where there is no generation config."""
        end = read_config(self.model_folder(model)).get("eos_token_id")
        return key_of(self._folder_digest("tokenizer", model, TOKENIZER_FILES), end)

    def data(self, settings: DataSettings) -> DataSettings:
        """The settings with hub data sets fixed at a revision."""

        def pinned() -> dict[str, Any]:
            from kdhpc.data.sources import pin_sources

            return pin_sources(settings).model_dump(mode="json", exclude_unset=True)

        return DataSettings.model_validate(self._pin(f"place of data {_label(settings)}", pinned))

    def data_files(self, settings: DataSettings) -> list[Path]:
        from kdhpc.data.sources import source_files

        return source_files(self.data(settings))

    def data_digest(self, settings: DataSettings) -> str:
        """Of the files' contents and the settings that shape a corpus, not of where the files are."""

        def digest() -> str:
            from kdhpc.data.sources import keyed_settings

            return key_of(self.digest(self.data_files(settings)), keyed_settings(self.data(settings)))

        return self._pin(f"data {_label(settings)}", digest)

    def plugin(self, reference: str) -> str:
        return self._pin(f"plug-in {reference}", lambda: file_digest(plugin_source(reference)))

    def digest(self, files: list[Path]) -> str:
        """Of the files' contents. They are read again only when a size, a time or an inode has changed."""
        marks = [(str(f), s.st_size, s.st_mtime_ns, s.st_ctime_ns, s.st_ino) for f in files for s in [f.stat()]]
        note = self._memory / f"digest-{key_of(marks)}.json"
        if not note.exists():
            slow = sum(size for _, size, *_ in marks) > QUICKLY_READ or any(f.suffix == ".safetensors" for f in files)
            if slow and not self.reads_weights:
                return note.stem
            with ThreadPoolExecutor(8) as pool:
                write_json(note, key_of(list(pool.map(file_digest, files))))
        return read_json(note)

    def _pin(self, label: str, answer: Callable[[], Any]) -> Any:
        if label not in self.pins:
            self.pins[label] = answer()
        return self.pins[label]

    def _folder_digest(self, what: str, model: ModelSettings, patterns: tuple[str, ...]) -> str:
        folder = self.model_folder(model)

        def digest() -> str:
            return self.digest(sorted({f for pattern in patterns for f in folder.glob(pattern) if f.is_file()}))

        return self._pin(f"{what} of {folder}", digest)

    def _download(self, model: ModelSettings, patterns: tuple[str, ...]) -> str:
        """An output folder stays with the revision that it first saw, whatever is pushed to the hub later."""
        note = self._memory / f"hub-{key_of(model.model, model.revision, patterns)}.json"
        known = read_json(note) if note.exists() else None
        if known and all(os.path.exists(os.path.join(known["folder"], name)) for name in known["files"]):
            return known["folder"]
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils import disable_progress_bars

        revision = Path(known["folder"]).name if known else model.revision
        in_subfolders = [f"*/{pattern}" for pattern in patterns if "jinja" not in pattern]  # exports, originals
        try:
            with nullcontext() if patterns == WEIGHT_FILES and sys.stderr.isatty() else disable_progress_bars():
                folder = snapshot_download(
                    str(model.model), revision=revision, allow_patterns=list(patterns), ignore_patterns=in_subfolders
                )
        except (OSError, ValueError) as error:
            reason = str(error).strip().splitlines()[0]
            raise KdhpcError(f"'{model.model}' is no folder here, and cannot be had from the hub: {reason}") from None
        write_json(note, {"folder": folder, "files": sorted(os.listdir(folder))})
        return folder

"""What the foreign formats share: a stream of samples becomes a cache, in the memory of one part."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, reduce
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from kdhpc.cache import format as cache
from kdhpc.cache.part import DIGEST, SUFFIX, Arrays, Part, write_part
from kdhpc.cache.top_k import write_head
from kdhpc.data.corpus import EVAL, ROW, TRAIN, Entry, write_entries, write_manifest
from kdhpc.data.tree import Tree
from kdhpc.errors import KdhpcError
from kdhpc.files import key_of, new_folder
from kdhpc.model.head import Head
from kdhpc.progress import Progress, log
from kdhpc.spec.sections import Contents

PART_BYTES = 1 << 28


class Imported(NamedTuple):
    tree: Tree  # one path
    record: dict[str, Any]
    arrays: Arrays
    contents: Contents


@dataclass(frozen=True)
class NamedTeacher:
    """The model that wrote foreign files. They do not carry its tokenizer or its head."""

    name: str
    folder: Path
    revision: str | None = None
    trust_remote_code: bool = False

    @cached_property
    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(self.folder, trust_remote_code=self.trust_remote_code)


class Source(ABC):
    """Foreign files. A subclass gives their samples, and fills in what it learns of them."""

    def __init__(self, folder: Path, teacher: NamedTeacher | None) -> None:
        self.folder, self.teacher, self.count = folder, teacher, 0
        self.model = teacher.name if teacher else None
        self.head: Head | None = None
        self.facts: dict[str, Any] = {}  # for the manifest
        self.dropped: Counter[str] = Counter()  # samples, by reason
        self.notes: Counter[str] = Counter()  # samples that were kept, by what was odd

    @abstractmethod
    def samples(self) -> Iterator[Imported]: ...

    def path_of(self, tokens: np.ndarray, mask: np.ndarray, where: str) -> Tree | None:
        """None, counted and told, for a sample without targets."""
        limit = self.vocabulary or 1 << 31
        if len(tokens) and not 0 <= int(tokens.min()) <= int(tokens.max()) < limit:
            raise KdhpcError(f"{where} has token ids outside 0 to {limit - 1}. Is it damaged, or another teacher's?")
        if not mask[1:].any():
            self.dropped["with no supervised token"] += 1
            log(f"{where} has no supervised token, and is left out.")
            return None
        return Tree.from_paths([(tokens.astype(np.int32), mask.astype(np.uint8))])

    @cached_property
    def vocabulary(self) -> int | None:
        return len(self.teacher.tokenizer) if self.teacher else None


def write_imported(source: Source, kind: str, destination: Path, eval_fraction: float) -> None:
    with new_folder(destination) as folder, torch.no_grad():
        corpus, parts = folder / cache.CORPUS, _Parts(folder / cache.PARTS)
        corpus.mkdir()
        write_entries(corpus, parts.take(source.samples(), Progress(source.count, "samples")))
        if not parts.index:
            raise KdhpcError(f"{source.folder} has no sample with a supervised token.")
        kept, held_out = len(parts.index), _hold_out(corpus, np.array(parts.prompts, np.uint64), eval_fraction)
        counts = {"read": source.count, "kept": kept, "train": kept - held_out, "eval": held_out}
        counts |= {"cut": 0, "repeated": 0, "prompt_only": 0}
        if source.teacher:
            source.teacher.tokenizer.save_pretrained(corpus / "tokenizer")
        write_manifest(
            corpus,
            vocabulary_size=source.vocabulary or parts.largest_id + 1,
            stop_tokens=[],
            template=None,
            template_args={},
            settings={"eval_fraction": eval_fraction},
            statistics=counts | {"dropped": source.dropped, "notes": source.notes},
        )
        written = parts.written
        contents = reduce(_widest, (Contents.model_validate(part.facts["contents"]) for part in written))
        if source.head is not None:
            write_head(folder / cache.PARTS / cache.HEAD, source.head)
            written.append(Part(folder / cache.PARTS / cache.HEAD))
        origin = {
            "model": source.model,
            "revision": source.teacher.revision if source.teacher else None,
            "imported": kind,
            "targets": key_of([part.checksum for part in written]),
        }
        cache.write_cache_manifest(
            folder, np.array(parts.index, cache.INDEX), written, contents, origin, **source.facts
        )
    for reason, count in source.dropped.items():
        log(f"Dropped: {count:,} {reason}.")
    for note, count in source.notes.items():
        log(f"In {count:,} of {source.count:,} samples, {note}.")


def _widest(first: Contents, second: Contents) -> Contents:
    return first if first.top_k >= second.top_k else second


class _Parts:
    """Writes the samples' arrays while their tokens go on to the corpus."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.largest_id = folder, 0
        self.written: list[Part] = []
        self.index: list[tuple[int, int]] = []
        self.prompts: list[int] = []

    def take(self, samples: Iterable[Imported], progress: Progress) -> Iterator[Entry]:
        held: list[Imported] = []
        size = 0
        for sample in samples:
            tree = sample.tree
            prompt = tree.tokens[: sample.record.get("prompt_boundary", tree.targets[0])]
            self.prompts.append(xxhash.xxh3_64_intdigest((prompt if len(prompt) > 1 else tree.tokens).tobytes()))
            self.largest_id = int(max(self.largest_id, tree.tokens.max(), sample.arrays.get("ids", tree.tokens).max()))
            self.index.append((len(self.written), len(held)))
            yield Entry(tree, TRAIN, sample.record | {"group": f"{self.prompts[-1]:016x}", "columns": {}})
            held.append(sample)
            size += sum(array.nbytes for array in sample.arrays.values())
            if size >= PART_BYTES:
                self._write(held)
                held, size = [], 0
            progress.advance()
        if held:
            self._write(held)

    def _write(self, samples: list[Imported]) -> None:
        # Samples differ in how wide their ids and counts need to be.
        types = {name: np.result_type(*{s.arrays[name].dtype for s in samples}) for name in samples[0].arrays}
        arrays = [{name: s.arrays[name].astype(dtype, copy=False) for name, dtype in types.items()} for s in samples]
        digests = np.array([sample.tree.digest().hex() for sample in samples], DIGEST)
        contents = reduce(_widest, (sample.contents for sample in samples))
        path = self.folder / f"{len(self.written):06d}{SUFFIX}"
        write_part(path, digests, arrays, {"contents": contents.model_dump(mode="json")})
        self.written.append(Part(path))


def _hold_out(corpus: Path, prompts: np.ndarray, fraction: float) -> int:
    """How many go to eval. Samples with one prompt stay together, unless all have the same one."""
    rows = np.memmap(corpus / "rows.bin", ROW, "r+")
    groups, numbers = np.unique(prompts if (prompts != prompts[0]).any() else rows["digest"], return_inverse=True)
    rows["split"][numbers < min(math.ceil(fraction * len(groups)), len(groups) - 1)] = EVAL
    rows.flush()
    return int((rows["split"] == EVAL).sum())

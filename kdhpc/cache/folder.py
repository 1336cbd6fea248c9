"""A finished cache, opened without torch: from a row of its corpus to the part that holds it."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import xxhash

from kdhpc.cache.format import CORPUS, HEAD, INDEX, INDEX_FILE, PARTS, mark_damaged, open_listed, read_cache_manifest
from kdhpc.cache.part import Damaged, Part
from kdhpc.data.corpus import Corpus
from kdhpc.errors import KdhpcError
from kdhpc.spec.cache import Contents

OPEN_FILES = 32


class CacheFolder:
    """Usable from threads, and from forked or spawned workers. Whatever it finds damaged, it marks for the next run."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        self.manifest = read_cache_manifest(self.folder)
        self.contents = Contents.model_validate(self.manifest["contents"])
        self.normalised: bool = self.manifest["normalised"]  # if not, the entries alone sum to 1
        self.has_entries: bool = self.manifest["entries"]
        self.has_head = HEAD in self.manifest["parts"]
        self.index = np.frombuffer(self._checked(INDEX_FILE), INDEX)
        self._checked(f"{CORPUS}/rows.bin")
        self.corpus = Corpus(self.folder / CORPUS)
        self._names = list(self.manifest["parts"])
        self._parts: dict[str, tuple[Part, Contents]] = {}
        self._open: OrderedDict[str, Part] = OrderedDict()

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return type(self), (self.folder,)

    @contextmanager
    def conversation(self, row: int) -> Iterator[tuple[Part, Contents, int]]:
        """Its part, what that part holds, which may be more than the cache promises, and its position there."""
        number, position = self.index[row].item()
        if number < 0:
            raise KdhpcError(f"Row {row} of the cache in {self.folder} has no targets.")
        name = self._names[number]
        with self.watching(name):
            if name not in self._parts:
                part = open_listed(self.folder / PARTS / name, self.manifest)
                self._parts[name] = part, Contents.model_validate(part.facts["contents"])
            part, stored = self._parts[name]
            if position >= len(part) or part.digests[position] != self.corpus.rows["digest"][row]:
                raise Damaged(part.path, f"it was made for other tokens than those of row {row}")
            self._open[name] = self._open.pop(name, part)
            while len(self._open) > OPEN_FILES:
                self._open.popitem(last=False)[1].close()
            yield part, stored, position

    @contextmanager
    def watching(self, name: str) -> Iterator[None]:
        try:
            yield
        except (Damaged, FileNotFoundError) as error:
            reason = str(error) if isinstance(error, Damaged) else f"{error.filename} is missing."
            raise KdhpcError(f"{reason} {mark_damaged(self.folder, self.manifest, name, reason)}") from None

    def _checked(self, name: str) -> bytes:
        with self.watching(name):
            data = (self.folder / name).read_bytes()
            if xxhash.xxh3_128_hexdigest(data) != self.manifest["files"][name]:
                raise Damaged(self.folder / name, "it does not match the manifest")
        return data

"""Reads every byte of a finished cache, and marks what is damaged for the next run."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from kdhpc.cache import format as cache
from kdhpc.cache.part import Damaged
from kdhpc.data.corpus import Corpus
from kdhpc.errors import KdhpcError
from kdhpc.files import MANIFEST, file_digest

READERS = 8  # a parallel file system gives one reader a fraction of its speed
TOKENS = f"{cache.CORPUS}/tokens.bin"


def verify(folder: Path) -> str:
    """A line on what was checked. Raises an error that names each damaged file."""
    suspects, manifest = cache.marked(folder), cache.read_cache_manifest(folder)
    faults = corpus_faults(folder, manifest)
    faults |= _file_faults(folder, {cache.INDEX_FILE: manifest["files"][cache.INDEX_FILE]})
    if (folder / MANIFEST).read_bytes() != json.dumps(manifest, indent=1).encode() + b"\n":
        faults[MANIFEST] = f"{folder / MANIFEST} has been edited."
    with ThreadPoolExecutor(READERS) as readers:
        found = readers.map(partial(_part_fault, folder, manifest), manifest["parts"])
        faults |= {name: fault for name, fault in zip(manifest["parts"], found, strict=True) if fault}
    cache.clear_marks(folder, suspects - {Path(name).name for name in faults})
    if faults:
        remedies = [cache.mark_damaged(folder, manifest, name, fault) for name, fault in faults.items()]
        raise KdhpcError("\n".join([*faults.values(), remedies[0]]))
    return f"{folder} is sound: {len(manifest['parts']):,} parts, the index and the corpus match their checksums."


def corpus_faults(folder: Path, manifest: dict[str, Any], tokens: bool = True) -> dict[str, str]:
    """What is wrong, by file."""
    faults = _file_faults(folder, {n: digest for n, digest in manifest["files"].items() if n != cache.INDEX_FILE})
    if tokens and not faults and not _tokens_are_sound(Corpus(folder / cache.CORPUS)):
        faults[TOKENS] = f"{folder / TOKENS} is damaged: it does not match the conversations' digests."
    return faults


def _tokens_are_sound(corpus: Corpus) -> bool:
    try:
        whole = (corpus.folder / "tokens.bin").stat().st_size == 4 * int(corpus.rows["nodes"].sum())
        return whole and all(corpus.tree(row) is not None for row in range(len(corpus)))
    except (KdhpcError, FileNotFoundError):
        return False


def _file_faults(folder: Path, digests: dict[str, str]) -> dict[str, str]:
    faults = {}
    for name, digest in digests.items():
        if not (folder / name).exists():
            faults[name] = f"{folder / name} is missing."
        elif file_digest(folder / name) != digest:
            faults[name] = f"{folder / name} is damaged: it does not match the manifest."
    return faults


def _part_fault(folder: Path, manifest: dict[str, Any], name: str) -> str | None:
    path = folder / cache.PARTS / name
    try:
        cache.open_listed(path, manifest).verify()
    except FileNotFoundError:
        return f"{path} is missing."
    except Damaged as error:
        return str(error)
    return None

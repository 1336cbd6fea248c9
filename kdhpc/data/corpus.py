"""The corpus on disk: token trees end to end, read by memory map."""

import json
from collections.abc import Iterable
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash
import zstandard

from kdhpc.data.tree import Tree
from kdhpc.errors import KdhpcError
from kdhpc.files import MANIFEST, read_manifest, write_json
from kdhpc.provenance import provenance

FORMAT, FORMAT_VERSION = "kdhpc corpus", 1
TRAIN, EVAL = 0, 1
ROW = np.dtype(
    [
        ("digest", "S32"),  # Tree.digest, in hexadecimal
        ("split", "u1"),
        ("nodes", "<i4"),
        ("targets", "<i4"),  # 0 for a row that holds only a prompt
        ("paths", "<i4"),
        ("longest", "<i4"),
        ("depth_sum", "<i8"),  # query-key pairs, for the cost of attention
        ("node_start", "<i8"),
        ("path_start", "<i8"),
        ("record_start", "<i8"),
        ("record_bytes", "<i8"),
    ]
)


class Entry(NamedTuple):
    tree: Tree
    split: int
    # `id`, `group`, `source`, `columns`, and whatever else a task needs. Bytes are stored apart, and each value once.
    record: dict[str, Any]


def write_entries(folder: Path, entries: Iterable[Entry]) -> None:
    """Streams entries into `folder`, which `write_manifest` then finishes."""
    with ExitStack() as stack:
        names = ("rows.bin", "tokens.bin", "kinds.bin", "branches.bin", "records.jsonl")
        rows, tokens, kinds, branches, records = (stack.enter_context((folder / name).open("wb")) for name in names)
        blobs, places = stack.enter_context((folder / "blobs.bin").open("wb")), {}

        def placed(blob: bytes) -> list[int]:
            if (key := xxhash.xxh3_128_digest(blob)) not in places:
                places[key] = [blobs.tell(), blobs.write(blob)]
            return places[key]

        for tree, split, record in entries:
            record = {key: placed(v) if isinstance(v, bytes) else v for key, v in record.items() if v != b""}
            starts, line = tree.branch_starts, json.dumps(record, default=str).encode() + b"\n"
            sizes = (len(tree), len(tree.targets), len(starts), tree.depth.max() + 1, tree.depth.sum(dtype=np.int64))
            offsets = (kinds.tell(), branches.tell() // 8, records.tell(), len(line))
            rows.write(np.array((tree.digest().hex(), split, *sizes, *offsets), ROW).tobytes())
            tokens.write(tree.tokens.astype("<i4").tobytes())
            kinds.write(tree.kinds.astype("u1").tobytes())
            branches.write(np.stack([starts, tree.depth[starts]], 1).astype("<i4").tobytes())
            records.write(line)


def write_manifest(folder: Path, **facts: Any) -> None:
    write_json(folder / MANIFEST, {"format": FORMAT, "format_version": FORMAT_VERSION, **facts, "made": provenance()})


class Corpus:
    """Train and eval conversations by row number. `tokenizer/` beside them holds the tokenizer with its template."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        self.manifest = read_manifest(folder, FORMAT, FORMAT_VERSION)

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return type(self), (self.folder,)

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def rows(self) -> np.ndarray:
        return self._map("rows.bin", ROW)

    @cached_property
    def _arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        branches = self._map("branches.bin", "<i4").reshape(-1, 2)
        return self._map("tokens.bin", "<i4"), self._map("kinds.bin", "u1"), branches, self._map("records.jsonl", "u1")

    def _map(self, name: str, dtype: Any) -> np.ndarray:
        return np.asarray(np.memmap(self.folder / name, dtype, "r"))

    def supervised_rows(self, split: int | None = None) -> np.ndarray:
        """Numbers of the rows that have targets, in one split or in both."""
        return np.flatnonzero((self.rows["targets"] > 0) & (split is None or self.rows["split"] == split))

    def tree(self, row: int) -> Tree:
        tokens, kinds, branches, _ = self._arrays
        entry = self.rows[row]
        nodes = slice(entry["node_start"], entry["node_start"] + entry["nodes"])
        starts, depths = branches[entry["path_start"] : entry["path_start"] + entry["paths"]].T
        shifts = np.repeat(depths - starts, np.diff(starts, append=entry["nodes"]))
        tree = Tree(tokens[nodes], kinds[nodes], np.arange(entry["nodes"], dtype=np.int32) + shifts)
        if tree.digest().hex().encode() != entry["digest"]:
            raise KdhpcError(f"Row {row} of the corpus in {self.folder} is damaged. Delete the folder and run again.")
        return tree

    def first_path(self, row: int) -> np.ndarray:
        """The tokens of the row's first path, as a view that reads nothing yet."""
        tokens, _, branches, _ = self._arrays
        entry = self.rows[row]
        length = branches[entry["path_start"] + 1, 0] if entry["paths"] > 1 else entry["nodes"]
        return tokens[entry["node_start"] :][:length]

    def record(self, row: int) -> dict[str, Any]:
        entry = self.rows[row]
        return json.loads(self._arrays[3][entry["record_start"] :][: entry["record_bytes"]].tobytes())

    def tools(self, row: int) -> list[dict[str, Any]]:
        """The row's tool schemas, in OpenAI's form."""
        return json.loads(self._blob(row, "tools") or "[]")

    def messages(self, row: int) -> list[dict[str, Any]]:
        """The row's canonical messages, uncut; none for plain text or tokens."""
        return json.loads(zstandard.decompress(blob)) if (blob := self._blob(row, "messages")) else []

    def _blob(self, row: int, name: str) -> bytes:
        start, size = self.record(row).get(name, (0, 0))
        return self._map("blobs.bin", "u1")[start : start + size].tobytes() if size else b""

"""The corpus on disk: token trees end to end, read by memory map."""

import json
from collections.abc import Iterable
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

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
    record: dict[str, Any]  # `id`, `group`, `columns`, `source`, `tools` (as JSON text) and whatever else a task needs


def write_entries(folder: Path, entries: Iterable[Entry]) -> None:
    """Streams entries into `folder`, which `write_manifest` then finishes."""
    with ExitStack() as stack:
        names = ("rows.bin", "tokens.bin", "kinds.bin", "branches.bin", "records.jsonl")
        rows, tokens, kinds, branches, records = (stack.enter_context((folder / name).open("wb")) for name in names)
        tools, tool_places = stack.enter_context((folder / "tools.jsonl").open("wb")), {}
        for tree, split, record in entries:
            if schemas := record.get("tools", "").encode():
                if (key := xxhash.xxh3_128_digest(schemas)) not in tool_places:
                    tool_places[key] = [tools.tell(), tools.write(schemas + b"\n")]
                record = record | {"tools": tool_places[key]}
            starts, line = tree.branch_starts, json.dumps(record, default=str).encode() + b"\n"
            sizes = (len(tree), len(tree.targets), len(starts), tree.depth.max() + 1, tree.depth.sum(dtype=np.int64))
            places = (kinds.tell(), branches.tell() // 8, records.tell(), len(line))
            rows.write(np.array((tree.digest().hex(), split, *sizes, *places), ROW).tobytes())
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

    def record(self, row: int) -> dict[str, Any]:
        entry = self.rows[row]
        return json.loads(self._arrays[3][entry["record_start"] :][: entry["record_bytes"]].tobytes())

    def tools(self, row: int) -> list[dict[str, Any]]:
        """The row's tool schemas, in OpenAI's form."""
        if "tools" not in (record := self.record(row)):
            return []
        start, size = record["tools"]
        return json.loads(self._map("tools.jsonl", "u1")[start : start + size].tobytes())

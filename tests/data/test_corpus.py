"""Token trees, and their way to disk and back."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest

from kdhpc.data.corpus import ROW, TRAIN, Corpus, Entry, corpus_fault, write_entries, write_manifest
from kdhpc.data.packing import Tree
from kdhpc.errors import KdhpcError
from tests.data.helpers import TOOLS, dialogue

RELEASED = Path(__file__).parents[1] / "released/version-1/cache/corpus"


def random_paths(seed):
    chance = random.Random(seed)
    lengths = [chance.randint(1, 9) for _ in range(chance.randint(1, 6))]
    return [
        (
            np.array(chance.choices([1, 2, 256], [6, 1, 1], k=n), np.int32),
            np.array(chance.choices([0, 1], k=n), np.uint8),
        )
        for n in lengths
    ]


def prefixes(tree):
    """Each node as the tokens from the root to it."""
    found = []
    for token, parent in zip(tree.tokens.tolist(), tree.parents(), strict=True):
        found.append((*(found[parent] if parent >= 0 else ()), token))
    return found


@pytest.mark.parametrize("seed", range(40))
def test_a_tree_holds_each_prefix_once_and_a_cut_what_its_targets_need(seed):
    paths = random_paths(seed)
    tree = Tree.from_paths(paths)
    nodes = prefixes(tree)
    assert sorted(nodes) == sorted({tuple(t[: n + 1].tolist()) for t, _ in paths for n in range(len(t))})
    targets = {tuple(t[: n + 1].tolist()) for t, kinds in paths for n in range(1, len(t)) if kinds[n]}
    assert sorted(nodes[node] for path, mask in tree.paths() for node in path[mask]) == sorted(targets)

    cut, kept = tree.cut(5)
    within = [nodes[node] for node in tree.targets[kept]]
    assert [prefixes(cut)[node] for node in cut.targets] == within
    assert set(within) == {target for target in targets if len(target) <= 5}
    assert set(prefixes(cut)) == {target[: n + 1] for target in within for n in range(len(target))}


def test_trees_come_back_as_written_or_are_reported_damaged(tmp_path):
    trees = [Tree.from_paths(random_paths(seed)) for seed in range(20)]
    write_entries(tmp_path, (Entry(tree, TRAIN, {"id": str(n)}) for n, tree in enumerate(trees)))
    write_manifest(tmp_path)
    corpus = Corpus(tmp_path)
    for row, tree in enumerate(trees):
        assert prefixes(corpus.tree(row)) == prefixes(tree) and (corpus.tree(row).kinds == tree.kinds).all()
        assert corpus.first_path(row).tolist() == tree.tokens[tree.paths()[0][0]].tolist()
        assert (corpus.record(row), corpus.tools(row), corpus.messages(row)) == ({"id": str(row)}, [], [])
    with (tmp_path / "tokens.bin").open("r+b") as file:
        file.write(b"\x07")
    with pytest.raises(KdhpcError, match=r"Row 0 .* damaged"):
        Corpus(tmp_path).tree(0)


def test_any_flipped_bit_and_any_cut_or_missing_file_is_found(prepared):
    folder, chance = (
        prepared([{"messages": dialogue(n), "tools": TOOLS} for n in (*range(9), 0)]).folder,
        random.Random(0),
    )
    assert corpus_fault(folder) is None
    for path in sorted(path for path in folder.rglob("*") if path.is_file()):
        sound = path.read_bytes()
        for _ in range(20):
            flipped = bytearray(sound)
            flipped[chance.randrange(len(sound))] ^= 1 << chance.randrange(8)
            path.write_bytes(flipped)
            assert corpus_fault(folder) or json.loads(flipped) == json.loads(sound), path
        path.write_bytes(sound[: len(sound) // 2])
        assert path.name in corpus_fault(folder, digest=None)
        path.unlink()
        assert path.name in corpus_fault(folder, digest=None)
        path.write_bytes(sound)


@pytest.mark.parametrize("released", [False, True])
@pytest.mark.parametrize("name", ["rows.bin", "tokens.bin", "kinds.bin", "branches.bin", "records.jsonl"])
def test_a_reader_never_uses_a_flipped_split_or_a_cut_file(prepared, tmp_path, released, name):
    source = RELEASED if released else prepared([{"messages": dialogue(n)} for n in range(9)]).folder
    folder = shutil.copytree(source, tmp_path / "copy")
    assert ("files" not in Corpus(folder).manifest) == released and corpus_fault(folder) is None
    content = bytearray((folder / name).read_bytes())
    if name == "rows.bin":
        content[ROW.fields["split"][1]] ^= 1
    (folder / name).write_bytes(content if name == "rows.bin" else content[:-8])
    assert name in corpus_fault(folder)
    with pytest.raises(KdhpcError, match=f"{name} is damaged"):
        corpus = Corpus(folder)
        corpus.tree(0), corpus.record(0)

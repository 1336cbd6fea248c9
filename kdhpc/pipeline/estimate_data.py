"""How much work a corpus is: counted where it has been prepared, and else estimated from a sample of the data."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from kdhpc.data.corpus import EVAL, Corpus, Entry
from kdhpc.data.dividing import split_into_packs
from kdhpc.data.sample import SAMPLED_CHARACTERS, sample_corpus
from kdhpc.data.tree import Tree, merge_paths
from kdhpc.files import MANIFEST
from kdhpc.model.sizes import ModelSizes
from kdhpc.pipeline.run import Run
from kdhpc.stages.prepare import converter_for

SAMPLED_ROWS = 256


@dataclass(frozen=True)
class Workload:
    prepared: bool  # so that the counts are exact
    rows: int
    held_out: int
    tokens: int
    targets: int
    sample: list[Tree]  # in random order
    largest: int  # the most tokens in one conversation, with its branches
    longest: int  # the most on one path, which a context must hold
    longest_source: str
    unread_limit: int = 0  # how long a row may be, where some were not searched

    @property
    def taught(self) -> list[Tree]:
        """Those of the sample that the teacher reads."""
        return [tree for tree in self.sample if tree.kinds.any()]

    @property
    def scale(self) -> float:
        """From the sample's work to the whole."""
        return self.tokens / sum(map(len, self.sample))


def workload_of(run: Run, folder: Path) -> Workload:
    return _counted(Corpus(folder)) if (folder / MANIFEST).exists() else _sampled(run, folder)


def _counted(corpus: Corpus) -> Workload:
    rows, longest = corpus.rows, int(corpus.rows["longest"].argmax())
    return Workload(
        prepared=True,
        rows=len(rows),
        held_out=int((rows["split"] == EVAL).sum()),
        tokens=int(rows["nodes"].sum(dtype=np.int64)),
        targets=int(rows["targets"].sum(dtype=np.int64)),
        sample=[corpus.tree(row) for row in np.random.default_rng(0).permutation(len(rows))[:SAMPLED_ROWS]],
        largest=int(rows["nodes"].max()),
        longest=int(rows["longest"][longest]),
        longest_source=str(corpus.record(longest).get("source")),
    )


def _sampled(run: Run, folder: Path) -> Workload:
    data, teacher = run.outputs.corpora[folder]
    tokenizer, data = run.inputs.model_folder(run.outputs.untrained(teacher)), run.inputs.data(data)
    converter = converter_for(data, tokenizer, run.job.task, teacher.trust_remote_code)

    def sampled(**changes: object) -> tuple[list[Entry], int, Entry]:
        entries, rows, largest = sample_corpus(data.model_copy(update=changes), converter, SAMPLED_ROWS)
        distinct = list({entry.tree.digest(): entry for entry in entries}.values())  # prepare drops duplicates
        return distinct, max(1, round(rows * len(distinct) / len(entries))), largest

    parts = [sampled(), *([sampled(path=data.eval_path)] if data.eval_path else [])]
    seen = [entry for entries, _, largest in parts for entry in (*entries, largest)]
    longest, rows = max(seen, key=lambda entry: entry.tree.depth.max()), sum(rows for _, rows, _ in parts)
    trees = [entry.tree for entry in parts[0][0]]
    tokens = round(sum(rows * np.mean([len(one.tree) for one in entries]) for entries, rows, _ in parts))
    # Files may be compressed, and a token is a few characters.
    size = max(sum(file.stat().st_size for file in run.inputs.data_files(data)), 3 * tokens)
    return Workload(
        prepared=False,
        rows=rows,
        held_out=parts[1][1] if data.eval_path else round(rows * data.eval_fraction),
        tokens=tokens,
        targets=round(sum(rows * np.mean([len(one.tree.targets) for one in entries]) for entries, rows, _ in parts)),
        sample=[trees[index] for index in np.random.default_rng(0).permutation(len(trees))],
        largest=max(len(entry.tree) for entry in seen),
        longest=int(longest.tree.depth.max()) + 1,
        longest_source=str(longest.record.get("source")),
        unread_limit=data.max_tokens * (size > SAMPLED_CHARACTERS and not data.limit),
    )


@dataclass(frozen=True)
class Packed:
    tokens: int  # after common prefixes are merged
    cost: float  # of the forward pass, in units of one token's work in the linear layers


def packed(trees: Sequence[Tree], budget: int, sizes: ModelSizes) -> list[Packed]:
    """The packs that a stage would make of `trees`. A masked model shares no prefix."""
    packs = []
    for members in split_into_packs(trees, budget, merged=not sizes.masked) if trees else ():
        chosen = [trees[member] for member in members]
        if sizes.masked:
            depth = np.concatenate([tree.depth for tree in chosen])
        else:
            depth = merge_paths([tree.tokens[nodes] for tree in chosen for nodes, _ in tree.paths()])[1]
        packs.append(Packed(len(depth), sizes.cost.of_nodes(depth, sum(len(tree.targets) for tree in chosen))))
    return packs

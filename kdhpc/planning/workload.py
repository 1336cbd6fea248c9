"""How much work a corpus is: counted where it has been prepared, and else estimated from a sample of the data.

What a run will write: its cache, and its arms' checkpoints and students.
"""

import math
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from kdhpc.cache.format import PARTS, is_finished
from kdhpc.cache.part import Part
from kdhpc.cache.plan import PART_BYTES, USUAL_TOP_K, CacheSetup, cache_bytes, part_cost, search_pool
from kdhpc.data.build import SAMPLED_CHARACTERS, sample_corpus
from kdhpc.data.corpus import EVAL, Corpus, Entry, note_lines
from kdhpc.data.filtering import Convert
from kdhpc.data.packing import Tree, common_prefix, merge_paths, split_into_packs
from kdhpc.data.sources import source_files
from kdhpc.files import MANIFEST
from kdhpc.model.sizes import ModelSizes, value_bytes
from kdhpc.pipeline.run import Run
from kdhpc.spec.arm import Arm
from kdhpc.spec.sections import Contents, DataSettings
from kdhpc.stages.prepare import converter_for
from kdhpc.training.budget import trained_parameters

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
    notes: Sequence[str] = ()  # on what is unread or left out
    without_repeats: "Workload | None" = None  # where weights repeat some conversations
    _packs: dict[tuple[int, ModelSizes], list["Packed"]] = field(default_factory=dict, init=False, compare=False)

    def packs(self, budget: int, sizes: ModelSizes) -> list["Packed"]:
        """Of the whole sample. The arms of a sweep all ask for the same ones."""
        if (budget, sizes) not in self._packs:
            self._packs[budget, sizes] = packed(self.sample, budget, sizes)
        return self._packs[budget, sizes]

    @property
    def distinct(self) -> "Workload":
        """With each conversation once, as the teacher reads them and the cache stores them."""
        return self.without_repeats or self

    @property
    def taught(self) -> list[Tree]:
        """Those of the sample that the teacher reads."""
        return [tree for tree in self.sample if tree.kinds.any()]

    @property
    def scale(self) -> float:
        """From the sample's work to the whole."""
        return self.tokens / sum(map(len, self.sample))


def workload_of(run: Run, folder: Path) -> Workload:
    if (folder / MANIFEST).exists():
        corpus = Corpus(folder)
        work = _counted(corpus, np.arange(len(corpus)))
        first = np.sort(np.unique(corpus.rows["digest"], return_index=True)[1])
        return replace(work, without_repeats=_counted(corpus, first)) if len(first) < len(corpus) else work
    data, teacher = run.outputs.corpora[folder]
    tokenizer, data = run.inputs.model_folder(run.outputs.untrained(teacher)), run.inputs.data(data)
    converter = converter_for(data, tokenizer, run.job.corpus_format, teacher.trust_remote_code)
    held_out = 0 if data.eval_path else data.eval_fraction

    def weighted(change: Callable[[float], float]) -> Workload:
        """A weight counts for the training rows alone."""
        weights = [held_out + (1 - held_out) * change(source.weight) for source in data.path]
        changes = {"path": [one.model_copy(update={"weight": w}) for one, w in zip(data.path, weights, strict=True)]}
        changes["eval_path"] = [source.model_copy(update={"weight": 1}) for source in data.eval_path or ()]
        return _sampled(data.model_copy(update=changes), converter)

    plain = weighted(lambda _: 1)
    if all(source.weight == 1 for source in data.path):
        return plain
    distinct = replace(weighted(lambda weight: min(weight, 1)), held_out=plain.held_out)
    return replace(weighted(lambda weight: weight), held_out=plain.held_out, without_repeats=distinct)


def _counted(corpus: Corpus, numbers: np.ndarray) -> Workload:
    rows, longest = corpus.rows[numbers], int(corpus.rows["longest"].argmax())
    return Workload(
        prepared=True,
        rows=len(rows),
        held_out=int((rows["split"] == EVAL).sum()),
        tokens=int(rows["nodes"].sum(dtype=np.int64)),
        targets=int(rows["targets"].sum(dtype=np.int64)),
        sample=[corpus.tree(row) for row in np.random.default_rng(0).permutation(numbers)[:SAMPLED_ROWS]],
        largest=int(rows["nodes"].max()),
        longest=int(corpus.rows["longest"][longest]),
        longest_source=str(corpus.record(longest).get("source")),
        notes=note_lines(corpus.manifest.get("statistics", {})),
    )


def _sampled(data: DataSettings, converter: Convert) -> Workload:
    notes: list[str] = []

    def sampled(**changes: object) -> tuple[list[Entry], int, Entry]:
        entries, rows, largest = sample_corpus(data.model_copy(update=changes), converter, SAMPLED_ROWS, notes)
        distinct = list({entry.tree.digest(): entry for entry in entries}.values())  # prepare drops duplicates
        return distinct, max(1, round(rows * len(distinct) / len(entries))), largest

    parts = [sampled(), *([sampled(path=data.eval_path)] if data.eval_path else [])]
    seen = [entry for entries, _, largest in parts for entry in (*entries, largest)]
    longest, rows = max(seen, key=lambda entry: entry.tree.depth.max()), sum(rows for _, rows, _ in parts)
    trees = [entry.tree for entry in parts[0][0]]
    tokens = round(sum(rows * np.mean([len(one.tree) for one in entries]) for entries, rows, _ in parts))
    # Files may be compressed, and a token is a few characters.
    size = max(sum(file.stat().st_size for file in source_files(data)), 3 * tokens)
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
        notes=notes,
    )


@dataclass(frozen=True)
class Packed:
    tokens: int  # after common prefixes are merged
    cost: float  # of the forward pass, in units of one token's work in the linear layers


def packed(trees: Sequence[Tree], budget: int, sizes: ModelSizes) -> list[Packed]:
    """The packs that a stage would make of `trees`. A masked model shares no prefix."""
    packs = []
    for members in split_into_packs(trees, budget, "never" if sizes.masked else "across_trees") if trees else ():
        chosen = [trees[member] for member in members]
        if sizes.masked:
            depth = np.concatenate([tree.depth for tree in chosen])
        else:
            depth = merge_paths([tree.tokens[nodes] for tree in chosen for nodes, _ in tree.paths()])[1]
        packs.append(Packed(len(depth), sizes.cost.of_nodes(depth, sum(len(tree.targets) for tree in chosen))))
    return packs


FEW_ENTRIES, MANY_ENTRIES = 10, 75  # for one target at the default settings, from a very sure and an unsure teacher
CORPUS_BYTES_A_TOKEN, BYTES_A_ROW, OTHER_FILES = 5, 400, 15
MEASURED_PARTS = 8


@dataclass(frozen=True)
class CacheEstimate:
    size: int
    low: int  # with a very sure teacher
    high: int  # and with an unsure one
    least: int  # with one entry a target
    files: int
    parts: int
    entries: float  # for one target
    basis: str  # finished, measured on the teacher's earlier parts, or assumed
    untaught: float  # the share of the conversations that the teacher has still to read
    copied: float = 0  # and the share that `finalize` copies, out of parts that also hold removed rows


def free_bytes(folder: Path) -> int:
    return shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free


def _entries_in(parts: list[Path], contents: Contents) -> float | None:
    """Those of a few conversations that were taught with the same sparse settings."""
    entries = targets = 0
    for part in map(Part, parts):
        stored = Contents.model_validate(part.facts["contents"])
        same = all(getattr(stored, name) == getattr(contents, name) for name in ("top_k", "min_p", "temperatures"))
        for position in range(0, len(part), len(part) // 64 + 1) if same and "counts" in part.names else ():
            counts = part.read(position, "counts").max(1)
            entries, targets = entries + int(counts.sum()), targets + len(counts)
    return entries / targets if targets else None


def _share_to_copy(setup: CacheSetup, holders: np.ndarray, names: list[str]) -> float:
    counts = np.bincount(holders[holders >= 0], minlength=len(names))
    partly_used = [count for count, name in zip(counts, names, strict=True) if count < len(Part(setup.pool / name))]
    return float(sum(partly_used) / len(holders))


def _part_count(setup: CacheSetup, work: Workload, packs: list[Packed], size: float) -> int:
    shared = float(np.mean([common_prefix(tree.tokens, work.sample[0].tokens) for tree in work.sample[1:]] or 0))
    if setup.part_tokens:
        count = sum(pack.tokens for pack in packs) * work.scale / setup.part_tokens
    else:
        cost = sum(pack.cost for pack in packs) * work.scale
        count = cost / part_cost(cost + 1, setup.sizes.cost.of_prefix(shared), setup.sizes)
    return min(work.rows, math.ceil(max(count, size / PART_BYTES, 1)))


def cache_estimate(setup: CacheSetup, work: Workload, packs: list[Packed], sparse: bool) -> CacheEstimate:
    """`packs` are the teacher's, of the sample. Decisions store no `sparse` targets."""
    if is_finished(setup.folder):
        sizes = [path.stat().st_size for path in setup.folder.rglob("*") if path.is_file()]
        parts = len(list((setup.folder / PARTS).iterdir()))
        return CacheEstimate(sum(sizes), sum(sizes), sum(sizes), 0, len(sizes), parts, 0, "finished", 0)
    contents, dtype = setup.contents, setup.teacher.dtype
    head = setup.sizes.vocabulary * setup.sizes.hidden * value_bytes(dtype) * contents.last_hidden
    tokenizer = setup.teacher_folder / "tokenizer.json"
    fixed = head + work.tokens * CORPUS_BYTES_A_TOKEN + work.rows * BYTES_A_ROW
    work = work.distinct  # only the corpus holds repeats
    fixed += tokenizer.stat().st_size * 3 // 2 if tokenizer.exists() else 0  # it is saved again, indented

    def size(entries: float) -> int:
        stored = [cache_bytes(work.tokens, work.targets, contents, setup.sizes, dtype, count) for count in (0, 1)]
        return round(fixed + stored[0] + (stored[1] - stored[0]) * min(entries, contents.top_k) * sparse)

    digests = np.unique(np.array([tree.digest().hex() for tree in work.taught or work.sample], "S32"))
    if work.prepared and work.targets:
        corpus = Corpus(setup.corpus)
        digests = np.unique(corpus.rows["digest"][corpus.supervised_rows()])
    holders, names, _ = search_pool(setup, digests)
    # Sampled rows may miss a small pool altogether, whose parts still tell how sure this teacher is.
    known = [setup.pool / name for name in names] or sorted(setup.pool.glob("[0-9a-f]*.safetensors"))
    if measured := _entries_in(known[:: len(known) // MEASURED_PARTS + 1], contents):
        entries, basis = (measured, measured, measured), "measured"
    elif max(contents.temperatures) <= 1 and contents.min_p >= Contents().min_p:
        entries, basis = (USUAL_TOP_K, FEW_ENTRIES, MANY_ENTRIES), "assumed"
    else:  # a flatter distribution, or a lower threshold, fills most of `top_k`
        entries, basis = (contents.top_k, FEW_ENTRIES, contents.top_k), "assumed"
    usual, low, high = map(size, entries)
    parts = _part_count(setup, work, packs, usual - head)
    files, each = parts + contents.last_hidden + OTHER_FILES, min(entries[0], contents.top_k) * sparse
    untaught, copied = float((holders < 0).mean()), _share_to_copy(setup, holders, names) if work.prepared else 0
    return CacheEstimate(usual, low, high, size(1), files, parts, each, basis, untaught, copied)


def arm_bytes(sizes: ModelSizes, arm: Arm) -> int:
    """Checkpoints of float32 weights and two moments, and the last and the best student."""
    students = 2 * sizes.parameters * value_bytes(arm.train.dtype)
    return arm.train.keep_checkpoints * 12 * trained_parameters(sizes, arm) + students

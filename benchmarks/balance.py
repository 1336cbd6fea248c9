"""How evenly 64 ranks share the work, simulated on corpora drawn from the real files. It runs no model."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.harness import Bench, Result
from benchmarks.workloads import DIALOGUES, GPU_SHAPES, LONG, job
from kdhpc.cache.plan import plan_parts
from kdhpc.data.corpus import TRAIN, Corpus, Entry, write_entries, write_manifest
from kdhpc.data.packs import cost_of, make_pack, share_trees
from kdhpc.data.tree import Tree, common_prefix
from kdhpc.files import write_json
from kdhpc.model.sizes import model_sizes
from kdhpc.pipeline.run import Run

RANKS, BATCH = 64, 256


def _drawn(real: Corpus, count: int) -> Iterator[Entry]:
    """Real conversations, each made unique after the prefix that the whole file shares."""
    trees, chance = [real.tree(row) for row in real.supervised_rows()], np.random.default_rng(0)
    shared = min(common_prefix(trees[0].tokens, tree.tokens) for tree in trees)
    for number in range(count):
        tree = trees[chance.integers(len(trees))]
        tokens = tree.tokens.copy()
        tokens[shared] = number
        yield Entry(replace(tree, tokens=tokens), TRAIN, {"id": number})


def _config(folder: Path, role: str) -> Path:
    write_json(folder / role / "config.json", GPU_SHAPES[role])
    return folder / role


def _balance(work: str, shares: Sequence[Sequence[Sequence[Tree]]], weight: float, target: float | None) -> Result:
    """Each share is a list of packs, which are really merged to be costed."""
    loads = np.array([sum(cost_of(make_pack(trees).depth, weight) for trees in share) for share in shares])
    note = f"the busiest has {loads.max() / loads.mean() - 1:.1%} more than the mean"
    return Result(work, 100 * loads.mean() / loads.max(), 100, "an even split", "% busy", target, note)


def measure(bench: Bench) -> Iterator[Result]:
    for workload, count in ((DIALOGUES, 20000), (LONG, 4000)):
        run = Run.open(job(bench, replace(workload, rows=(1000, 1000), cpu_tokens=32768)))
        folder = bench.scratch / f"balance-{count}"
        folder.mkdir()
        write_entries(folder, _drawn(Corpus(run.corpus_folder), count // 10 if bench.small else count))
        write_manifest(folder)
        corpus, teacher = Corpus(folder), _config(folder, "teacher")
        setup = replace(run.outputs.cache_setup(), corpus=folder, folder=folder / "cache", teacher_folder=teacher)
        plan = plan_parts(setup)
        shares = [[list(map(corpus.tree, plan.rows_of(p))) for p in plan.share(rank, RANKS)] for rank in range(RANKS)]
        work = f"teach {len(corpus):,} {workload.name} on {RANKS} ranks"
        yield _balance(work, shares, setup.sizes.attention_weight, round(1 / 1.05, 3))

        weight, trees = model_sizes(_config(folder, "student")).attention_weight, list(map(corpus.tree, range(BATCH)))
        shares = [[[trees[index] for index in share]] for share in share_trees(trees, RANKS, weight)]
        yield _balance(f"a step of {BATCH} {workload.name} on {RANKS} ranks", shares, weight, None)

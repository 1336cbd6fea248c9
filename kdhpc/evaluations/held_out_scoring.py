"""Held-out cross-entropy, KL to the teacher and top-1 agreement, over all supervised tokens and by their kind."""

from functools import partial
from typing import Any

import numpy as np
import torch

from kdhpc.cache.reader import Cache
from kdhpc.data.corpus import EVAL
from kdhpc.data.packing import PROSE, TOOL_CALL
from kdhpc.evaluations.evaluation import Scores
from kdhpc.model.mesh import Mesh
from kdhpc.model.self_check import load_verified
from kdhpc.training.arm import Scoring
from kdhpc.training.budget import EVALUATION_PACK
from kdhpc.training.dataset import Lesson, Lessons
from kdhpc.training.losses import Chunk, cross_entropy, divergence, measure_targets

METRICS = ("ce", "kl", "agreement")
FURTHEST_TURNS, CONTEXT_TOKENS, SHOWN_TOKENS = 5, 120, 400


def _per_target(exact: bool, taught: bool, chunk: Chunk) -> torch.Tensor:
    """[targets, METRICS]. An imported cache may hold no distribution, and is then not `taught`."""
    columns = [divergence("forward_kl", *chunk.outcomes(1.0, exact)), chunk.agrees()] if taught else []
    return torch.stack([cross_entropy(chunk), *columns], 1)


def _metrics(lesson: Lesson, values: np.ndarray) -> dict[str, tuple[float, float]]:
    kinds = lesson.tree.kinds[lesson.tree.targets]
    parts = {"": values, "/prose": values[kinds == PROSE], "/tool_calls": values[kinds == TOOL_CALL]}
    return {
        name + suffix: (part[:, column].sum(dtype=np.float64), len(part))
        for suffix, part in parts.items()
        for column, name in enumerate(METRICS[: values.shape[1]])
    }


def _furthest_turn(lesson: Lesson, kl: np.ndarray) -> dict[str, Any]:
    tree, of_node = lesson.tree, np.zeros(len(lesson.tree))
    of_node[tree.targets] = kl
    turns = []
    for nodes, mask in tree.paths():
        for start, stop in np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2):
            turns.append((of_node[nodes[start:stop]].mean(), nodes[:start][-CONTEXT_TOKENS:], nodes[start:stop]))
    mean, context, turn = max(turns, key=lambda found: found[0])
    return {
        "row": lesson.row,
        "mean_kl": float(mean),
        "context": tree.tokens[context].tolist(),
        "tokens": tree.tokens[turn[:SHOWN_TOKENS]].tolist(),
        "kl": of_node[turn[:SHOWN_TOKENS]].round(4).tolist(),
    }


def score(scoring: Scoring, mesh: Mesh) -> Scores:
    setup, folder = scoring.setup, scoring.model_folder
    assert setup.cache is not None
    cache = Cache(setup.cache)
    exact = setup.contents.last_hidden and cache.has_head
    needs = setup.contents.model_copy(update={"layers": (), "last_hidden": exact})
    lessons = Lessons(setup.corpus, setup.cache, needs, [1.0] if cache.has_top_k and not exact else [], None)
    dtype = getattr(torch, scoring.dtype)
    student = load_verified(folder, scoring.model, dtype, mesh)
    teacher_head = lessons.teacher_head(mesh.device)
    rows = lessons.corpus.supervised_rows(EVAL).tolist()
    mine = lessons.share(rows, mesh, student.sizes.cost)
    measure, results, turns = partial(_per_target, exact, exact or cache.has_top_k), {}, []
    for group in lessons.groups(mine, student, EVALUATION_PACK):
        pack, targets = lessons.work(group, student).inputs
        of_states = partial(measure_targets, measure, targets.to(mesh.device), teacher_head)
        values = student.with_head(student(pack).last, of_states)
        for lesson, own in zip(group, values.cpu().split(pack.target_counts), strict=True):
            results[lesson.row] = _metrics(lesson, own.numpy())
            turns += [_furthest_turn(lesson, own[:, METRICS.index("kl")].numpy())] if own.shape[1] > 1 else []
    results = {row: metrics for found in mesh.gather(results) for row, metrics in found.items()}
    turns = sorted((turn for found in mesh.gather(turns) for turn in found), key=lambda turn: -turn["mean_kl"])
    kl = "exact" if exact else "lower bound" if cache.normalised else "over the stored entries"
    scores = Scores(extras={"kl": kl, "furthest": turns[:FURTHEST_TURNS]})
    for row in rows:
        scores.add(str(lessons.corpus.record(row)["group"]), results[row])
    return scores

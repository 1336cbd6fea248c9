"""Held-out accuracy, proper scores and calibration against the gold answers, for each K."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from kdhpc.data.corpus import EVAL
from kdhpc.evaluations.evaluation import Model, Scores
from kdhpc.model.mesh import Mesh
from kdhpc.tasks.decision.corpus import CHOICE, SCORE, YES_NO, Decisions, Example
from kdhpc.tasks.decision.decider import Decider
from kdhpc.tasks.decision.evaluation import BY_TYPE, METRICS
from kdhpc.tasks.decision.task import calibration, cross_entropy, ranked_probability_score

TYPE_NAMES = {YES_NO: "yes_no", CHOICE: "choice", SCORE: "score"}


def measure(example: Example, log_probabilities: Tensor) -> dict[str, float]:
    probabilities, target = log_probabilities.exp(), torch.tensor(example.target, dtype=torch.float64)
    chosen, ce = probabilities.argmax(), cross_entropy(log_probabilities, target)
    values = {
        "accuracy": target[chosen] == target.max(),
        "ce": ce,
        "kl": ce + torch.xlogy(target, target).sum(),
        "brier": (probabilities - target).square().sum(),
        "confidence": probabilities[chosen],
        "outcome": target[chosen],
    }
    if example.type == SCORE:
        values["rps"] = ranked_probability_score(probabilities, target, len(target))
    return {name: float(value) for name, value in values.items()}


def score(model: Model, mesh: Mesh) -> Scores:
    arm, corpus = model.setup.arm, Decisions(model.setup.corpus)
    decider = Decider.load(model.folder, model.settings, getattr(torch, model.dtype), mesh)
    think, answering = decider.additions.think, decider.additions.passes
    reads = sorted({1, *think.passes, *(arm.think.eval_passes if arm.think else ())}) if think else [1]
    rows = corpus.in_split(EVAL).tolist()
    examples = [corpus.example(row, decider.prompter) for row in corpus.share(rows, mesh)]
    examples = [one for one in examples if decider.fits(one.prompt)]
    found = zip(examples, decider.log_probabilities([one.prompt for one in examples], reads), strict=True)
    mine = {one.row: (one.type, {k: measure(one, logs) for k, logs in by_k.items()}) for one, by_k in found}
    results = {row: result for some in mesh.gather(mine) for row, result in some.items()}

    curves: dict[str, Any] = {}
    for passes in reads:
        measured = [results[row][1][passes] for row in rows if row in results]
        stated = (np.array([values[name] for values in measured]) for name in ("confidence", "outcome"))
        parts, curves[str(passes)] = calibration(*stated)
        for values, part in zip(measured, parts, strict=True):
            values["ece"] = part

    scores = Scores(extras={"passes": answering, "reliability": curves, "too_long": len(rows) - len(results)})
    for row in rows:  # one that is too long stays in line, with no weight
        kind, by_k = results.get(row, (None, {passes: {} for passes in reads}))
        views = {"": by_k[answering]} | {f"/K={passes}": by_k[passes] for passes in reads}
        metrics = {name + suffix: values.get(name) for suffix, values in views.items() for name in METRICS}
        for each, suffix in TYPE_NAMES.items():
            metrics |= {f"{name}/{suffix}": views[""].get(name) if each == kind else None for name in BY_TYPE}
        sums_and_counts = {name: (value or 0.0, float(value is not None)) for name, value in metrics.items()}
        scores.add(str(corpus.record(row)["group"]), sums_and_counts)
    return scores

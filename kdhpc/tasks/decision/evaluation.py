"""Held-out accuracy, proper scores and calibration against the gold answers, for each number of passes K.

One run of the largest K gives the answers after every smaller one. Training shares the scoring rules, which take
tensors of [decisions, options] whose unused places have probability 0. This module loads without torch.
"""

from typing import TYPE_CHECKING, Any

from kdhpc.evaluations.evaluation import Evaluation, Model, Scores
from kdhpc.reporting.blocks import Block, Lines, Section, Table, Text
from kdhpc.spec.job import Metric
from kdhpc.training.arm import ArmSetup

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor

    from kdhpc.model.mesh import Mesh

METRICS = {
    "accuracy": "accuracy",
    "ce": "cross-entropy",
    "kl": "KL",
    "brier": "Brier score",
    "rps": "RPS",
    "ece": "calibration error",
}
BY_TYPE = [name for name in METRICS if name != "ece"]  # whose parts add up over all decisions only
TYPES = {"yes_no": "yes/no", "choice": "choice", "score": "score"}
BINS = 10  # of confidence, for calibration


class GoldAnswers(Evaluation):
    name = "decision"
    metrics = {
        "kl": Metric(False, "KL divergence from the gold answer, in nats a decision."),
        "ce": Metric(False, "Cross-entropy of the gold answer, in nats a decision."),
        "accuracy": Metric(True, "The share of decisions whose likeliest option is the gold one.", is_task=True),
        "brier": Metric(False, "The squared distance between the probabilities and the gold answer."),
        "rps": Metric(False, "The ranked probability score, on ordinal questions."),
        "ece": Metric(False, "Expected calibration error: how far confidence is from accuracy."),
    }

    def key(self, setup: ArmSetup, reads: list[Any]) -> Any:
        think = setup.arm.sections.get("think")
        return [reads[0], think and think.eval_passes]

    def run(self, model: Model, mesh: "Mesh") -> Scores:
        import numpy as np
        import torch

        from kdhpc.data.corpus import EVAL
        from kdhpc.tasks.decision.corpus import CHOICE, SCORE, YES_NO, Decisions
        from kdhpc.tasks.decision.decider import Decider

        arm, corpus = model.setup.arm, Decisions(model.setup.corpus)
        decider = Decider.load(model.folder, model.settings, getattr(torch, model.dtype), mesh)
        asked = arm.sections.get("think")
        think, answering = decider.additions.think, decider.additions.passes
        reads = sorted({1, *think.passes, *(asked.eval_passes if asked else ())}) if think else [1]
        rows = corpus.in_split(EVAL).tolist()
        examples = [corpus.example(row, decider.prompter) for row in corpus.share(rows, mesh)]
        examples = [one for one in examples if decider.fits(one.prompt)]
        found = zip(examples, decider.log_probabilities([one.prompt for one in examples], reads), strict=True)
        mine = {
            one.row: (one.type, {k: _measure(logs, one.target, one.type == SCORE) for k, logs in by_k.items()})
            for one, by_k in found
        }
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
            for each, suffix in zip((YES_NO, CHOICE, SCORE), TYPES, strict=True):
                metrics |= {f"{name}/{suffix}": views[""].get(name) if each == kind else None for name in BY_TYPE}
            sums_and_counts = {name: (value or 0.0, float(value is not None)) for name, value in metrics.items()}
            scores.add(str(corpus.record(row)["group"]), sums_and_counts)
        return scores

    def sections(self, scores: dict[str, Scores], best: Model | None) -> list[Section]:
        return [_section(scores)]


def _measure(log_probabilities: "Tensor", gold: list[float], is_ordinal: bool) -> dict[str, float]:
    probabilities, target = log_probabilities.exp(), log_probabilities.new_tensor(gold)
    chosen, ce = probabilities.argmax(), cross_entropy(log_probabilities, target)
    values = {
        "accuracy": target[chosen] == target.max(),
        "ce": ce,
        "kl": ce + target.xlogy(target).sum(),
        "brier": (probabilities - target).square().sum(),
        "confidence": probabilities[chosen],
        "outcome": target[chosen],
    }
    if is_ordinal:
        values["rps"] = ranked_probability_score(probabilities, target, len(target))
    return {name: float(value) for name, value in values.items()}


def cross_entropy(log_probabilities: "Tensor", target: "Tensor") -> "Tensor":
    return -(target * log_probabilities).sum(-1)


def ranked_probability_score(probabilities: "Tensor", target: "Tensor", levels: "Tensor | int") -> "Tensor":
    """The mean over all levels but the last of the squared gap between the cumulative distributions."""
    return (probabilities - target).cumsum(-1).square().sum(-1) / (levels - 1)  # from the last level on, the gap is 0


def calibration(confidence: "np.ndarray", outcome: "np.ndarray") -> tuple["np.ndarray", list[tuple[float, float, int]]]:
    """Each decision's part of the expected calibration error, which is their mean; and the reliability curve.

    The curve has the mean confidence, the mean outcome and the number of decisions of each bin that holds any.
    """
    import numpy as np

    bins = np.minimum(confidence * BINS, BINS - 1).astype(int)
    sizes, stated, found = (np.bincount(bins, weights, BINS) for weights in (None, confidence, outcome))
    curve = [(float(stated[b] / sizes[b]), float(found[b] / sizes[b]), int(sizes[b])) for b in np.flatnonzero(sizes)]
    return np.sign(found - stated)[bins] * (outcome - confidence), curve


def _section(scores: dict[str, Scores]) -> Section:
    means = {row: each.means() for row, each in scores.items()}
    curves = {row: each.extras["reliability"] for row, each in scores.items()}
    by_passes = [
        [row, int(passes), *(means[row].get(f"{name}/K={passes}") for name in METRICS)]
        for row in scores
        for passes in curves[row]
    ]
    by_type = [
        [row, words, round(sum(each.counts[f"ce/{kind}"])), *(means[row].get(f"{name}/{kind}") for name in BY_TYPE)]
        for row, each in scores.items()
        for kind, words in TYPES.items()
        if f"ce/{kind}" in means[row]
    ]
    blocks: list[Block] = [
        Text(
            "Each model is measured against the gold answers, after K passes. Its row in the main table is that of the "
            "largest K that it was trained with. RPS is over the score questions alone."
        ),
        *(
            Text(f"{row} is measured without {each.extras['too_long']:,} decisions that are longer than its context.")
            for row, each in scores.items()
            if each.extras["too_long"]
        ),
        Table(["arm", "K", *METRICS.values()], by_passes),
        Table(["arm", "questions", "held out", *map(METRICS.__getitem__, BY_TYPE)], by_type),
    ]

    def reliability(title: str, series: dict[str, list[list[float]]]) -> Lines:
        points = {name: [(stated, found) for stated, found, _ in curve] for name, curve in series.items()}
        return Lines(
            title, "probability of the chosen option", "share right", points | {"calibrated": [(0, 0), (1, 1)]}
        )

    blocks.append(reliability("Reliability", {row: curves[row][str(s.extras["passes"])] for row, s in scores.items()}))
    blocks += [
        reliability(f"Reliability of {row}, by K", {f"K={passes}": curve for passes, curve in by_k.items()})
        for row, by_k in curves.items()
        if len(by_k) > 1
    ]
    return Section("Decisions", blocks)

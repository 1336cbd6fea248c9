"""Held-out accuracy, proper scores and calibration against the gold answers, for each K."""

from typing import TYPE_CHECKING, Any

from kdhpc.evaluations.evaluation import Evaluation, Model, Scores
from kdhpc.reporting.blocks import Block, Lines, Section, Table, Text
from kdhpc.spec.job import Metric
from kdhpc.training.arm import ArmSetup

if TYPE_CHECKING:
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


class GoldAnswers(Evaluation):
    name = "decision"
    metrics = {
        "kl": Metric(False, "KL divergence from the gold answer, in nats a decision."),
        "ce": Metric(False, "Cross-entropy of the gold answer, in nats a decision."),
        "accuracy": Metric(True, "The share of decisions whose likeliest option is the gold one."),
        "brier": Metric(False, "The squared distance between the probabilities and the gold answer."),
        "rps": Metric(False, "The ranked probability score, on ordinal questions."),
        "ece": Metric(False, "Expected calibration error: how far confidence is from accuracy."),
    }

    def key(self, setup: ArmSetup, reads: list[Any]) -> Any:
        think = setup.arm.sections.get("think")
        return [reads[0], think and think.eval_passes]

    def run(self, model: Model, mesh: "Mesh") -> Scores:
        from kdhpc.tasks.decision.scorer import score

        return score(model, mesh)

    def sections(self, scores: dict[str, Scores], best: Model | None) -> list[Section]:
        return [_section(scores)]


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

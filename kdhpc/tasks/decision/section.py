"""The report's section on decisions. Importable without torch."""

from kdhpc.evaluations.evaluation import Scores
from kdhpc.reporting.blocks import Block, Lines, Section, Table, Text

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


def section(scores: dict[str, Scores]) -> Section:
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

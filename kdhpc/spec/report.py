"""The `report` section of a job file, and the metrics that it can name."""

from typing import NamedTuple

from pydantic import field_validator

from kdhpc.errors import did_you_mean
from kdhpc.spec.settings import Settings


class Metric(NamedTuple):
    higher_is_better: bool
    meaning: str


# In order of preference, for a report whose `metric` is not set.
METRICS = {
    "kl": Metric(False, "KL divergence from the teacher, in nats a token; for decisions, from the gold answer."),
    "ce": Metric(False, "Cross-entropy of the recorded answers, in nats a token or a decision."),
    "agreement": Metric(True, "The share of tokens at which student and teacher have the same first choice."),
    "own_kl": Metric(False, "KL divergence from a model to the teacher, on the model's own samples."),
    "success": Metric(True, "The share of episodes that end with the right answer."),
    "valid_calls": Metric(True, "The share of tool calls that name a tool on offer, with arguments that fit it."),
    "accuracy": Metric(True, "The share of decisions whose likeliest option is the gold one."),
    "brier": Metric(False, "The squared distance between the probabilities and the gold answer."),
    "rps": Metric(False, "The ranked probability score, on ordinal questions."),
    "ece": Metric(False, "Expected calibration error: how far confidence is from accuracy."),
}


def metric_of(name: str) -> Metric:
    """A name such as `kl/tool_calls` is a part of the metric before the slash."""
    return METRICS.get(name.partition("/")[0], Metric(False, ""))


class ReportSettings(Settings):
    """How arms are compared."""

    metric: str | None = None
    """The held-out metric that picks the best arm, such as `ce` or `kl/tool_calls`. By default `kl`, if measured."""
    control: str | None = None
    """The arm that the others are measured against. By default, the first."""

    @field_validator("metric")
    @classmethod
    def _is_measured(cls, metric: str | None) -> str | None:
        if metric is not None and (whole := metric.partition("/")[0]) not in METRICS:
            raise ValueError(f"no metric '{whole}'. {did_you_mean(whole, METRICS)}")
        return metric

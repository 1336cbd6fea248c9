"""The answer that a report opens with: which arm is best, by how much, and whether that is more than noise.

The noise of the held-out sample comes from a paired bootstrap over its groups, and that of training from the spread
over seeds. The two are joined in Welch's interval, which is widened for the number of arms that are compared.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from kdhpc.reporting.blocks import counted, figure
from kdhpc.spec.job import Metric, ReportSettings

RESAMPLES = 2000
DRAWS_AT_ONCE = 1 << 22
FEWEST_GROUPS = 5  # a bootstrap over fewer says nothing
RISK = 0.05


class MetricSample(NamedTuple):
    """One model's metric on each held-out example. The metric is the sum of `sums` over the sum of `counts`."""

    groups: Sequence[str]
    sums: Sequence[float]
    counts: Sequence[float]

    @property
    def mean(self) -> float:
        return sum(self.sums) / total if (total := sum(self.counts)) else math.nan


@dataclass(frozen=True)
class Difference:
    value: float
    margin: float | None  # half the width of its interval; None with too few groups
    sample_error: float  # the standard error from the choice of held-out groups
    seed_error: float | None  # and from the seeds; None where no arm has several

    @property
    def is_clear(self) -> bool:
        return self.margin is not None and abs(self.value) > self.margin


def t_quantile(tail: float, freedom: float) -> float:
    """The value that Student's t exceeds in size with probability `tail`."""
    # With t = sqrt(freedom) x tan(angle), the angle's density is a power of its cosine.
    angles = np.linspace(0, math.pi / 2, 20_001)
    mass = np.append(0, np.cumsum(np.cos((angles[1:] + angles[:-1]) / 2) ** (freedom - 1)))
    return math.sqrt(freedom) * math.tan(np.interp(1 - tail, mass / mass[-1], angles))


class Comparison:
    """Arms, each with one sample a seed. Every resample draws the same groups for all of them."""

    def __init__(self, arms: Mapping[str, Sequence[MetricSample]]) -> None:
        self.seeds = {name: np.array([sample.mean for sample in samples]) for name, samples in arms.items()}
        resampled, self.groups = _resample([sample for samples in arms.values() for sample in samples])
        ends = np.cumsum([len(samples) for samples in arms.values()])
        self._resampled = {name: part.mean(1) for name, part in zip(arms, np.split(resampled, ends, 1), strict=False)}

    def value(self, arm: str) -> float:
        return float(self.seeds[arm].mean())

    def spread(self, arm: str) -> float | None:
        """The standard deviation over its seeds."""
        return float(self.seeds[arm].std(ddof=1)) if len(self.seeds[arm]) > 1 else None

    def difference(self, arm: str, other: str, comparisons: int = 1) -> Difference:
        """Its interval is wider for more `comparisons`, since the best of many equal arms leads by luck."""
        value = self.value(arm) - self.value(other)
        draws = self._resampled[arm] - self._resampled[other]
        freedom = max(self.groups - 1, 1)
        of_sample = float(np.nanvar(draws)) * self.groups / freedom
        of_seeds = self._seed_variances(arm, other)
        seed_error = math.sqrt(sum(variance for variance, _ in of_seeds)) if of_seeds else None
        if self.groups < FEWEST_GROUPS:
            return Difference(value, None, math.sqrt(of_sample), seed_error)
        sources = [(of_sample, freedom), *of_seeds]
        total = sum(variance for variance, _ in sources)
        # Welch and Satterthwaite's degrees of freedom
        pooled = 1 / sum((variance / total) ** 2 / degrees for variance, degrees in sources) if total else freedom
        margin = t_quantile(RISK / comparisons, pooled) * math.sqrt(total)
        return Difference(value, margin, math.sqrt(of_sample), seed_error)

    def _seed_variances(self, *arms: str) -> list[tuple[float, int]]:
        """Of the arms' means, with their degrees of freedom.

        An arm with one seed is taken to vary as the other does or, if that has one too, as the remaining arms do.
        """
        if several := [seeds for arm in arms if len(seeds := self.seeds[arm]) > 1]:
            lone = len(arms) - len(several)
            return [(float(seeds.var(ddof=1)) * (1 / len(seeds) + lone), len(seeds) - 1) for seeds in several]
        freedom = sum(len(seeds) - 1 for seeds in self.seeds.values())
        squares = sum(float(seeds.var()) * len(seeds) for seeds in self.seeds.values())
        return [(len(arms) * squares / freedom, freedom)] if freedom else []


def _resample(samples: Sequence[MetricSample]) -> tuple[np.ndarray, int]:
    """Each sample's metric on each resample of the groups, [RESAMPLES, samples], and the number of groups."""
    counted = {group for one in samples for group, count in zip(one.groups, one.counts, strict=True) if count}
    numbers = {group: number for number, group in enumerate(sorted(counted))}
    totals = np.zeros((len(numbers) + 1, 2, len(samples)))  # the last row takes the groups that count for nothing
    for column, sample in enumerate(samples):
        places = [numbers.get(group, -1) for group in sample.groups]
        np.add.at(totals[:, :, column], places, np.stack([sample.sums, sample.counts], 1))
    size, chance, means = len(numbers), np.random.default_rng(0), []
    at_once = max(1, DRAWS_AT_ONCE // size)
    for first in range(0, RESAMPLES, at_once):
        draws = chance.integers(size, size=(min(at_once, RESAMPLES - first), size))
        weights = np.stack([np.bincount(draw, minlength=size) for draw in draws])
        sums, counts = np.tensordot(weights.astype(float), totals[:-1], 1).transpose(1, 0, 2)
        means.append(sums / np.where(counts, counts, np.nan))
    return np.concatenate(means), size


Samples = Mapping[str, Mapping[str, MetricSample]]  # by the report's row, then by metric


@dataclass(frozen=True)
class Place:
    """One arm with its seeds taken together. `low` and `high` bound its difference from the control."""

    arm: str
    value: float
    seeds: int
    seed_spread: float | None
    difference: float | None = None
    low: float | None = None
    high: float | None = None
    beyond_noise: bool | None = None


@dataclass(frozen=True)
class Verdict:
    headline: str
    reasons: list[str] = field(default_factory=list)
    metric: str | None = None
    higher_is_better: bool | None = None
    control: str | None = None
    best: str | None = None
    against: str | None = None  # the control or, where that is best, the runner-up
    beyond_noise: bool | None = None  # the lead of `best` over `against`; None where it cannot be told
    groups: int = 0
    ranking: list[Place] = field(default_factory=list)


def decide(
    samples: Samples,
    families: Mapping[str, str],
    untrained: Sequence[str],
    asked: ReportSettings,
    metrics: Mapping[str, Metric],
) -> Verdict:
    """`families` gives each of the job's arms the name that its seeds share."""
    found = dict.fromkeys(name for arm in families for name in _measured(samples.get(arm, {})))
    measured = [name for name in found if name.partition("/")[0] in metrics]
    if not measured:
        if any(arm in samples for arm in families):
            advice = "Hold some conversations out with data.eval_fraction or data.eval_path."
            return Verdict("No arm has a held-out score, so none can be called best.", [advice])
        return Verdict("No arm has been evaluated yet.")
    usual = next((name for name in metrics if name in measured), measured[0])
    metric = asked.metric if asked.metric in measured else usual
    arms = _by_family(samples, families, metric)
    control = families.get(asked.control, asked.control) if asked.control else next(iter(families.values()))
    comparison, higher = Comparison(arms), metrics[metric.partition("/")[0]].higher_is_better
    order = sorted(arms, key=lambda arm: (comparison.value(arm) * (-1 if higher else 1), arm != control))
    best, rivals = order[0], max(len(order) - 1, 1)
    against = control if control in order[1:] else next(iter(order[1:]), None)

    value = figure(comparison.value(best))
    headline, reasons, clear = f"{best} is the only arm with a score: {metric} {value}.", [], None
    if against:
        lead = comparison.difference(best, against, rivals)
        clear = None if lead.margin is None else lead.is_clear
        headline = _headline(best, against, metric, lead)
        role = "the control" if against == control else "the runner-up"
        reasons += [_lead(comparison, best, against, role, metric, lead), _noise(comparison, lead, rivals)]
        if clear and order[1] != against and not comparison.difference(best, order[1], rivals).is_clear:
            reasons.append(f"Its lead over the runner-up, {order[1]}, is within noise.")
    reasons += _other_views(samples, families, untrained, metric, higher, best)
    if asked.metric not in (None, metric):
        reasons.append(f"report.metric is {asked.metric}, which was not measured. Measured: {', '.join(measured)}.")
    if absent := [arm for arm in families if metric not in _measured(samples.get(arm, {}))]:
        reasons.append(f"Left out, with no {metric} so far: {', '.join(absent)}.")
    ranking = [_place(comparison, arm, control, rivals) for arm in order]
    return Verdict(headline, reasons, metric, higher, control, best, against, clear, comparison.groups, ranking)


def _measured(samples: Mapping[str, MetricSample]) -> list[str]:
    return [metric for metric, sample in samples.items() if math.isfinite(sample.mean)]


def _by_family(samples: Samples, families: Mapping[str, str], metric: str) -> dict[str, list[MetricSample]]:
    arms: dict[str, list[MetricSample]] = {}
    for arm, family in families.items():
        if (sample := samples.get(arm, {}).get(metric)) and math.isfinite(sample.mean):
            arms.setdefault(family, []).append(sample)
    return arms


def _place(comparison: Comparison, arm: str, control: str, rivals: int) -> Place:
    own = (arm, comparison.value(arm), len(comparison.seeds[arm]), comparison.spread(arm))
    if arm == control or control not in comparison.seeds:
        return Place(*own)
    gap = comparison.difference(arm, control, rivals)
    if gap.margin is None:
        return Place(*own, gap.value)
    return Place(*own, gap.value, gap.value - gap.margin, gap.value + gap.margin, gap.is_clear)


def _headline(best: str, against: str, metric: str, lead: Difference) -> str:
    if not lead.value:
        return f"{best} and {against} tie on {metric}."
    if lead.margin is None:
        return f"{best} leads on {metric}, on too little held-out data to tell that from noise."
    if lead.is_clear:
        return f"{best} is best on {metric}, and beats {against} by more than noise."
    return f"{best} leads on {metric}, but is within noise of {against}."


def _lead(comparison: Comparison, best: str, against: str, role: str, metric: str, lead: Difference) -> str:
    theirs = comparison.value(against)
    share = f" ({abs(lead.value / theirs):.1%})" if theirs else ""
    return (
        f"Its {metric} is {figure(comparison.value(best))}, against {figure(theirs)} for {role}, {against}: "
        f"{figure(abs(lead.value))}{share} {'higher' if lead.value > 0 else 'lower'}."
    )


def _noise(comparison: Comparison, lead: Difference, rivals: int) -> str:
    groups = counted(comparison.groups, "held-out group")
    if lead.margin is None:
        return f"The bootstrap needs {FEWEST_GROUPS} groups, and has {groups}. Raise data.eval_fraction, or add data."
    size, widened = abs(lead.value), f", widened for {rivals} comparisons" if rivals > 1 else ""
    interval = (
        f"The lead's 95% interval is {figure(size - lead.margin)} to {figure(size + lead.margin)}, "
        f"from a paired bootstrap over {groups}"
    )
    if lead.seed_error is None:
        return f"{interval}{widened}. Each arm has one seed, so the luck of training is not counted."
    errors = f"standard errors {figure(lead.sample_error)} and {figure(lead.seed_error)}"
    few_seeds = not lead.is_clear and size > 4 * math.hypot(lead.sample_error, lead.seed_error)
    advice = " So few seeds say little about their spread: more would narrow it." if few_seeds else ""
    return f"{interval} and the spread over seeds ({errors}){widened}.{advice}"


def _other_views(
    samples: Samples, families: Mapping[str, str], untrained: Sequence[str], metric: str, higher: bool, best: str
) -> list[str]:
    """What would make a reader think again."""

    def means(rows: Mapping[str, str], name: str) -> dict[str, float]:
        arms = _by_family(samples, rows, name)
        return {arm: sum(sample.mean for sample in seeds) / len(seeds) for arm, seeds in arms.items()}

    views, sign = [], -1 if higher else 1
    entropies = means(families, "ce")
    if metric.partition("/")[0] == "kl" and best in entropies and len(entropies) > 1:
        lowest = min(entropies, key=lambda arm: (entropies[arm], arm != best))
        if lowest == best:
            views.append(f"It also has the lowest cross-entropy, {figure(entropies[best])}.")
        else:
            views.append(
                f"On cross-entropy {lowest} is ahead of it, {figure(entropies[lowest])} against "
                f"{figure(entropies[best])}. KL favours arms that were trained on it."
            )
    for row, value in means({row: row for row in untrained}, metric).items():
        if sign * value <= sign * means(families, metric)[best]:
            views.append(f"No arm beats the row '{row}', whose {metric} is {figure(value)}.")
    return views

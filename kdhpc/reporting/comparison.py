"""The 95% interval of the difference between two arms on one metric.

The noise of the held-out sample comes from a paired bootstrap over its groups, and that of training from the spread
over seeds. Each gets Student's t at its own degrees of freedom, and the two margins add in squares (Banerjee's
interval). Welch's joint degrees of freedom would trust a few seeds that happen to agree. The interval is widened for
the number of arms that are compared.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

RESAMPLES = 2000
DRAWS_AT_ONCE = 1 << 22
FEWEST_GROUPS = 6  # five coins all fall alike more than 5% of the time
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
        """Whether its interval leaves out zero."""
        return self.margin is not None and abs(self.value) > self.margin

    @property
    def beyond_noise(self) -> bool | None:
        """None unless both kinds of noise were measured."""
        return None if self.margin is None or self.seed_error is None else self.is_clear


@lru_cache(maxsize=1024)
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
        totals = _totals([sample for samples in arms.values() for sample in samples])
        self.groups, resampled = len(totals), _resample(totals)
        self._resampled, self._by_group, start = {}, {}, 0
        for name, samples in arms.items():
            own = slice(start, start := start + len(samples))
            sums, counts = totals[:, :, own].sum(2).T
            self._resampled[name], self._by_group[name] = resampled[:, own].mean(1), sums / np.where(counts, counts, 1)

    def value(self, arm: str) -> float:
        return float(self.seeds[arm].mean())

    def spread(self, arm: str) -> float | None:
        """The standard deviation over its seeds."""
        return float(self.seeds[arm].std(ddof=1)) if len(self.seeds[arm]) > 1 else None

    def difference(self, arm: str, other: str, comparisons: int = 1) -> Difference:
        """Its interval is wider for more `comparisons`, since the best of many equal arms leads by luck."""
        value, risk = self.value(arm) - self.value(other), RISK / comparisons
        freedom = max(self.groups - 1, 1)
        # The factor is the jackknife's. A bootstrap over a few groups of uneven size understates the error.
        of_sample = float(np.nanstd(self._resampled[arm] - self._resampled[other])) * self.groups / freedom
        seed_error, seed_margin = self._of_seeds(arm, other, risk)
        if self.groups < FEWEST_GROUPS:
            return Difference(value, None, of_sample, seed_error)
        margin = math.hypot(t_quantile(risk, freedom) * of_sample, seed_margin)
        # On a metric of 0 or 1, two arms may differ in too few groups for a bootstrap, however many are held out.
        if (~np.isclose(self._by_group[arm], self._by_group[other], rtol=1e-12, atol=0)).sum() < FEWEST_GROUPS:
            margin = max(margin, abs(value))
        return Difference(value, margin, of_sample, seed_error)

    def _of_seeds(self, arm: str, other: str, risk: float) -> tuple[float | None, float]:
        """The standard error and the margin: Student's or Welch's, whichever is wider.

        An arm with one seed is taken to vary as the other does or, if that has one too, as the remaining arms do.
        """
        pair = [self.seeds[arm], self.seeds[other]]
        pool = pair if sum(map(len, pair)) > 2 else list(self.seeds.values())
        if not (freedom := sum(len(seeds) - 1 for seeds in pool)):
            return None, 0.0
        spread = sum(float(seeds.var()) * len(seeds) for seeds in pool) / freedom
        estimates: list[tuple[float, float]] = [(spread * sum(1 / len(seeds) for seeds in pair), freedom)]
        if spread and min(map(len, pair)) > 1:
            own = [(float(seeds.var(ddof=1)) / len(seeds), len(seeds) - 1) for seeds in pair]
            total = sum(variance for variance, _ in own)
            estimates.append((total, 1 / sum((variance / total) ** 2 / degrees for variance, degrees in own)))
        margins = [(math.sqrt(v), t_quantile(risk, round(degrees, 1)) * math.sqrt(v)) for v, degrees in estimates]
        return max(margins, key=lambda found: found[1])


def _totals(samples: Sequence[MetricSample]) -> np.ndarray:
    """[groups, 2, samples]: the sum and the count of each group that counts for some sample."""
    counted = {group for one in samples for group, count in zip(one.groups, one.counts, strict=True) if count}
    numbers = {group: number for number, group in enumerate(sorted(counted))}
    totals = np.zeros((len(numbers) + 1, 2, len(samples)))  # the last row takes the groups that count for nothing
    for column, sample in enumerate(samples):
        places = [numbers.get(group, -1) for group in sample.groups]
        np.add.at(totals[:, :, column], places, np.stack([sample.sums, sample.counts], 1))
    return totals[:-1]


def _resample(totals: np.ndarray) -> np.ndarray:
    """[RESAMPLES, samples]: each sample's metric on each resample of the groups."""
    size, chance, means = len(totals), np.random.default_rng(0), []
    at_once = max(1, DRAWS_AT_ONCE // size)
    for first in range(0, RESAMPLES, at_once):
        draws = chance.integers(size, size=(min(at_once, RESAMPLES - first), size))
        weights = np.bincount((draws + size * np.arange(len(draws))[:, None]).ravel(), minlength=draws.size)
        sums, counts = np.tensordot(weights.reshape(draws.shape).astype(float), totals, 1).transpose(1, 0, 2)
        means.append(sums / np.where(counts, counts, np.nan))
    return np.concatenate(means)

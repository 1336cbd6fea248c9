"""Whether the difference between two arms is more than noise: that of the held-out sample, and that of the seed."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

RESAMPLES = 2000
DRAWS_AT_ONCE = 1 << 22
FEWEST_GROUPS = 5  # a bootstrap over fewer says nothing
RISK = 0.05


class Sample(NamedTuple):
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

    def __init__(self, arms: Mapping[str, Sequence[Sample]]) -> None:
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


def _resample(samples: Sequence[Sample]) -> tuple[np.ndarray, int]:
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

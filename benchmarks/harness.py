"""What every benchmark is given, and what it gives back."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Bench:
    data: Path  # the public samples
    scratch: Path
    gpu: bool
    small: bool = False  # only check that the benchmark runs


@dataclass(frozen=True)
class Result:
    """Two figures from one run, for which more is better."""

    work: str
    ours: float
    baseline: float
    baseline_name: str
    unit: str
    target: float | None  # for ours / baseline
    note: str = ""

    @property
    def ratio(self) -> float:
        return self.ours / self.baseline

"""A model's held-out results, kept for each example so that the report can tell a gain from noise."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from kdhpc.errors import KdhpcError
from kdhpc.files import MANIFEST, checksum_holds, new_folder, provenance, read_manifest, with_checksum, write_json

FORMAT, FORMAT_VERSION = "kdhpc scores", 1


@dataclass
class Scores:
    """A metric is the sum of its `sums` over the sum of its `counts`. Models that one scorer measured line up."""

    groups: list[str] = field(default_factory=list)  # of each example
    sums: dict[str, list[float]] = field(default_factory=dict)
    counts: dict[str, list[float]] = field(default_factory=dict)
    extras: dict[str, Any] = field(default_factory=dict)  # for the scorer's own section of the report

    def add(self, group: str, metrics: dict[str, tuple[float, float]]) -> None:
        """One example's (sum, count) for every metric."""
        self.groups.append(group)
        for name, (total, count) in metrics.items():
            self.sums.setdefault(name, []).append(float(total))
            self.counts.setdefault(name, []).append(float(count))

    def means(self) -> dict[str, float]:
        return {name: sum(self.sums[name]) / sum(counts) for name, counts in self.counts.items() if sum(counts)}

    def write(self, destination: Path, weights: str | None = None) -> None:
        """`weights` tells the saved student that was measured from one that is saved again in its place."""
        with new_folder(destination) as folder:
            facts = {"format": FORMAT, "format_version": FORMAT_VERSION, "made": provenance(), "weights": weights}
            write_json(folder / MANIFEST, with_checksum(facts | {"scores": asdict(self)}))

    @classmethod
    def read(cls, folder: Path) -> "Scores":
        return cls(**read_scores_manifest(folder)["scores"])


def read_scores_manifest(folder: Path) -> dict[str, Any]:
    manifest = read_manifest(folder, FORMAT, FORMAT_VERSION)
    has_checksum = manifest.keys() != {"format", "format_version", "made", "scores"}
    if has_checksum and not checksum_holds(manifest):
        raise KdhpcError(f"{folder / MANIFEST} is damaged: it does not match its checksum.")
    return manifest

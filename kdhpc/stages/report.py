"""report: the arms side by side."""

from collections.abc import Sequence
from pathlib import Path

from kdhpc.files import write_json
from kdhpc.tasks.scores import Scores
from kdhpc.tasks.setup import Scoring


def report(scorings: Sequence[Scoring], output: Path, key: str | None) -> None:
    """`key` marks a report that is complete."""
    arms: dict[str, dict[str, float]] = {}
    for scoring in scorings:
        if scoring.destination.exists():
            arms.setdefault(scoring.row, {}).update(Scores.read(scoring.destination).means())
    write_json(output / "report.json", {"key": key, "arms": arms})

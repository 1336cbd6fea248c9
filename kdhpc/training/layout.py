"""The files of one arm. Importable without torch."""

from dataclasses import dataclass
from pathlib import Path

FORMAT, FORMAT_VERSION = "kdhpc arm", 1
LOGS = ("metrics.jsonl", "eval.jsonl")


def _by_step(folder: Path) -> dict[int, Path]:
    return dict(sorted((int(path.name.removeprefix("step-")), path) for path in folder.glob("step-*")))


@dataclass(frozen=True)
class ArmFolder:
    path: Path

    @property
    def model(self) -> Path:
        return self.path / "model"

    @property
    def budget(self) -> Path:
        """Holds the smaller pack size after a run out of memory."""
        return self.path / "budget.json"

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step}"

    def checkpoints(self) -> dict[int, Path]:
        return _by_step(self.path / "checkpoints")

    def candidate(self, step: int) -> Path:
        """The student of a step that was the best so far."""
        return self.path / "candidates" / f"step-{step}"

    def candidates(self) -> dict[int, Path]:
        return _by_step(self.path / "candidates")

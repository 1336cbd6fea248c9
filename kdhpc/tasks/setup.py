"""The paths and settings that training or scoring one arm takes. Importable without torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kdhpc.spec.arm import Arm
from kdhpc.spec.cache import Contents


@dataclass(frozen=True)
class ArmSetup:
    name: str
    arm: Arm
    task: str  # `module:Class`
    folder: Path
    student_folder: Path
    corpus: Path
    cache: Path | None  # finished if the arm reads it
    contents: Contents  # of the cache, as the job asks for it
    origin: dict[str, Any]  # names and revisions, for the model card
    earlier: tuple[Path, ...] = ()  # folders of this arm with fewer `more_steps`, whose checkpoints it goes on from

    @property
    def needs(self) -> Contents:
        return self.arm.needs(self.contents)


@dataclass(frozen=True)
class Scoring:
    """One model measured by one scorer."""

    row: str  # its row in the report: an arm, or an untrained student
    scorer: str  # `module:function`, which takes this and the ranks, and returns Scores
    model_folder: Path
    setup: ArmSetup  # the arm's, or that of the first arm that starts from this student
    destination: Path

    @property
    def is_ready(self) -> bool:
        return self.model_folder.is_dir()

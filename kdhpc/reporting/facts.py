"""What is known of a run, as plain data for the report's sections."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kdhpc.progress import StageState
from kdhpc.spec.report import ReportSettings


@dataclass(frozen=True)
class ArmFacts:
    family: str  # the name that its seeds share
    settings: Mapping[str, Any]
    steps: Sequence[Mapping[str, Any]]  # the lines of metrics.jsonl
    evaluations: Sequence[Mapping[str, Any]]  # and of eval.jsonl


@dataclass(frozen=True)
class StageFacts:
    name: str
    done: bool
    attempts: Sequence[StageState]  # by every array task
    made: Mapping[str, Any] | None  # the provenance of its output


@dataclass(frozen=True)
class RunFacts:
    title: str
    settings: ReportSettings
    arms: Mapping[str, ArmFacts]
    stages: Sequence[StageFacts]
    corpora: Mapping[str, Path]  # the finished ones, by whose they are
    origins: Mapping[str, Mapping[str, Any]]  # `model`, `revision` and `key`, by role

    @property
    def families(self) -> dict[str, str]:
        return {name: arm.family for name, arm in self.arms.items()}

"""The paths and settings that making one cache takes."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from kdhpc.model.sizes import ModelSizes, model_sizes
from kdhpc.spec.cache import Contents
from kdhpc.spec.models import TeacherSettings


@dataclass(frozen=True)
class CacheSetup:
    corpus: Path
    pool: Path  # every part that this teacher has written
    folder: Path
    contents: Contents
    teacher_folder: Path
    teacher: TeacherSettings
    origin: dict[str, Any]  # the teacher's `model`, `revision` and `key`
    part_tokens: int | None
    job_file: str

    @cached_property
    def sizes(self) -> ModelSizes:
        return model_sizes(self.teacher_folder, self.teacher.config)

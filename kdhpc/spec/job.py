"""The job file: one experiment, and nothing about a cluster."""

from graphlib import CycleError, TopologicalSorter
from typing import Any, Self

from pydantic import Field, model_validator

from kdhpc.errors import did_you_mean
from kdhpc.spec.arm import Arm, expand, without_seed
from kdhpc.spec.base import Settings
from kdhpc.spec.cache import CacheSettings, Contents
from kdhpc.spec.data import DataSettings
from kdhpc.spec.models import StudentSettings, TeacherSettings
from kdhpc.spec.report import ReportSettings
from kdhpc.spec.train import TrainSettings


class Job(Settings):
    """Only `output`, `data.path`, the two models and `arms` are required."""

    output: str = Field(min_length=1)
    """The folder for all results. Relative paths start at the working directory."""
    data: DataSettings | None = None
    """The conversations. Left out with `cache.path`."""
    teacher: TeacherSettings | None = None
    """The model to learn from. Left out with `cache.path`."""
    cache: CacheSettings = CacheSettings()
    """What the cache holds beyond the arms' needs."""
    student: StudentSettings | None = None
    """The model to train, unless an arm names its own."""
    train: TrainSettings = TrainSettings()
    """The schedule, unless an arm overrides it."""
    arms: dict[str, Arm] = Field(min_length=1)
    """The students to train and compare, by name."""
    report: ReportSettings = ReportSettings()
    """How arms are compared."""

    @model_validator(mode="before")
    @classmethod
    def _expand_arms(cls, job: Any) -> Any:
        if not isinstance(job, dict) or not isinstance(job.get("arms"), dict):
            return job
        arms: dict[str, Any] = {}
        for entry, settings in job["arms"].items():
            for name, arm in expand(str(entry), settings, job) if isinstance(settings, dict) else [(entry, settings)]:
                if name in arms:
                    raise ValueError(f"arms: two arms are named '{name}'.")
                arms[name] = arm
        return job | {"arms": arms}

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for section in ("data", "teacher"):
            if self.cache.path is None and getattr(self, section) is None:
                raise ValueError(f"{section}: is required, unless 'cache.path' names a finished cache.")
            if self.cache.path is not None and getattr(self, section) is not None:
                raise ValueError(f"{section}: 'cache.path' takes its place. Remove one of the two.")
        if self.teacher and self.teacher.arm and self.teacher.arm not in self.arms:
            raise ValueError(f"teacher.arm: no arm '{self.teacher.arm}'. {did_you_mean(self.teacher.arm, self.arms)}")
        families = {*self.arms, *(without_seed(name, arm) for name, arm in self.arms.items())}
        if (control := self.report.control) and control not in families:
            raise ValueError(f"report.control: no arm '{control}'. {did_you_mean(control, families)}")
        try:
            self.arms_in_order()
        except CycleError as error:
            raise ValueError(f"arms: these wait for each other: {' -> '.join(error.args[1])}.") from None
        return self

    def parent_of(self, name: str) -> str | None:
        """The arm that this one starts from. Among several seeds of that arm, the one with its own seed."""
        arm = self.arms[name]
        if arm.student.arm is None:
            return None
        for parent in (arm.student.arm, f"{arm.student.arm}-seed{arm.train.seed}"):
            if parent in self.arms:
                return parent
        raise ValueError(f"arms.{name}.student.arm: no arm '{arm.student.arm}'. {did_you_mean(parent, self.arms)}")

    def first_student(self, name: str) -> StudentSettings:
        """The untrained model that an arm descends from."""
        parent = self.parent_of(name)
        return self.first_student(parent) if parent else self.arms[name].student

    def arms_in_order(self) -> list[str]:
        """Each arm after those whose result it starts from or learns from."""
        order: TopologicalSorter[str] = TopologicalSorter({name: [] for name in self.arms})
        for name, arm in self.arms.items():
            teacher = self.teacher.arm if self.teacher and arm.reads_cache else None
            order.add(name, *filter(None, [self.parent_of(name), teacher]))
        return list(order.static_order())

    @property
    def contents(self) -> Contents:
        """What the cache must hold: its own settings, and all that the arms read."""
        asked = Contents.model_validate(self.cache.model_dump(include=set(Contents.model_fields)))
        arms = self.arms.values()
        return asked.model_copy(
            update={
                "temperatures": tuple(sorted({1.0, *asked.temperatures, *(t for a in arms for t in a.temperatures)})),
                "last_hidden": asked.last_hidden or any(arm.reads_last_hidden for arm in arms),
                "layers": tuple(sorted({*asked.layers, *(layer for arm in arms for layer in arm.teacher_layers)})),
            }
        )

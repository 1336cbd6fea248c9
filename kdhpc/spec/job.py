"""The job file: one experiment, and nothing about a cluster."""

from graphlib import CycleError, TopologicalSorter
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from kdhpc.errors import did_you_mean, printable
from kdhpc.spec.arm import TEACHER, UNTRAINED, Arm, expand, without_seed
from kdhpc.spec.on_policy import EvaluateSettings
from kdhpc.spec.report import ReportSettings
from kdhpc.spec.sections import CacheSettings, DataSettings, StudentSettings, TeacherSettings, TrainSettings
from kdhpc.spec.settings import Settings

MAX_ARMS = 1000  # with seeds and sweeps written out
MAX_CHAIN = 50  # arms that each start from the one before, or learn from it


class Job(Settings):
    """Only `output`, `data.path`, the two models and `arms` are required."""

    output: str = Field(min_length=1)
    """The folder for all results. Relative paths start at the working directory."""
    task: Literal["chat", "decision"] = "chat"
    """Whether students write text, or give probabilities for options."""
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
    """The students to train and compare, by name. At most 1,000, counting seeds and sweeps."""
    evaluate: EvaluateSettings = EvaluateSettings()
    """Roll-outs on held-out prompts."""
    report: ReportSettings = ReportSettings()
    """How arms are compared."""

    @model_validator(mode="before")
    @classmethod
    def _expand_arms(cls, job: Any) -> Any:
        if not isinstance(job, dict) or not isinstance(job.get("arms"), dict):
            return job
        # A section whose lines are all commented out is empty.
        job = job | {name: {} for name in ("cache", "train", "evaluate", "report") if job.get(name, {}) is None}
        arms: dict[str, Any] = {}
        for entry, settings in job["arms"].items():
            for name, arm in expand(str(entry), settings, job) if isinstance(settings, dict) else [(entry, settings)]:
                if name in arms:
                    raise ValueError(f"arms: two arms are named '{name}'.")
                if printable(str(name)) != str(name):
                    raise ValueError(f"arms: '{name}' cannot name an arm: it has a control character.")
                if len(arms) == MAX_ARMS:
                    raise ValueError(f"arms.{entry}: a job has at most {MAX_ARMS:,} arms, counting seeds and sweeps.")
                arms[name] = arm
        return job | {"arms": arms}

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for section in ("data", "teacher"):
            if self.cache.path is None and getattr(self, section) is None:
                raise ValueError(f"{section}: is required, unless 'cache.path' names a finished cache.")
            if self.cache.path is not None and getattr(self, section) is not None:
                raise ValueError(f"{section}: 'cache.path' takes its place. Remove one of the two.")
        for teacher in (self.teacher, *(arm.teacher for arm in self.arms.values())):
            if teacher and teacher.arm and teacher.arm not in self.arms:
                raise ValueError(f"teacher.arm: no arm '{teacher.arm}'. {did_you_mean(teacher.arm, self.arms)}")
        families = {*self.arms, *(without_seed(name, arm) for name, arm in self.arms.items())}
        if (control := self.report.control) and control not in families:
            raise ValueError(f"report.control: no arm '{control}'. {did_you_mean(control, families)}")
        self._arms_suit_the_task()
        chains: dict[str, int] = {}
        try:
            for name in self.arms_in_order():
                chains[name] = 1 + max((chains[earlier] for earlier in self._waits_for(name)), default=0)
                if chains[name] > MAX_CHAIN:
                    raise ValueError(f"arms.{name}: at most {MAX_CHAIN} arms may follow each other in a chain.")
        except CycleError as error:
            raise ValueError(f"arms: these wait for each other: {' -> '.join(error.args[1])}.") from None
        return self

    def _arms_suit_the_task(self) -> None:
        if self.task == "decision" and (self.cache.last_hidden or self.cache.positions == "all"):
            raise ValueError(
                "cache: for decisions it holds the options' logits and `layers` at the answer slots alone."
            )
        if self.task == "decision" and self.data and (self.data.chat_template or self.data.template_args):
            raise ValueError("data.chat_template: decisions have a prompt of their own, and no chat template.")
        for name, arm in self.arms.items():
            if self.task == "chat" and (arm.think or arm.decision):
                raise ValueError(f"arms.{name}: 'think' and 'decision' need 'task: decision' at the top of the job.")
            plain = all(t.kind in ("ce", "forward_kl", "hidden") and not t.exact for t in arm.loss.values())
            if self.task == "decision" and (arm.on_policy or not plain):
                raise ValueError(f"arms.{name}: a decision arm has the losses ce, forward_kl and hidden, off-policy.")
        acting = [name for name, arm in self.arms.items() if arm.on_policy]
        if (self.evaluate.rollouts or self.evaluate.like) and (
            self.evaluate.like or next(iter(acting), "")
        ) not in acting:
            raise ValueError("evaluate: roll-outs take their tools from an on-policy arm, which 'like' must name.")
        for row in self.evaluate.rollouts or ():
            if row not in (rows := [*self.arms, UNTRAINED, TEACHER]):
                raise ValueError(f"evaluate.rollouts: no arm '{row}'. {did_you_mean(row, rows)}")

    @property
    def teaches(self) -> bool:
        """Whether it makes a cache. Arms are measured against one, unless all are on-policy."""
        if self.task == "decision":  # which are measured against their gold answers
            return any(arm.reads_cache for arm in self.arms.values()) and self.teacher is not None
        return self.teacher is not None and not all(arm.on_policy for arm in self.arms.values())

    def teacher_of(self, name: str) -> TeacherSettings | None:
        """The model that an arm learns from, live or through the cache that this job makes."""
        arm = self.arms[name]
        return self.teacher if arm.reads_cache else arm.teacher

    def parent_of(self, name: str) -> str | None:
        """The arm that this one starts from. Among several seeds of that arm, the one with its own seed."""
        arm = self.arms[name]
        if arm.student.arm is None:
            return None
        for parent in (arm.student.arm, f"{arm.student.arm}-seed{arm.train.seed}"):
            if parent in self.arms:
                return parent
        if any(without_seed(*other) == arm.student.arm for other in self.arms.items()):
            raise ValueError(f"arms.{name}.student.arm: '{arm.student.arm}' has no seed {arm.train.seed}.")
        hint = did_you_mean(arm.student.arm, self.arms)
        raise ValueError(f"arms.{name}.student.arm: no arm '{arm.student.arm}'. {hint}")

    def first_student(self, name: str) -> StudentSettings:
        """The untrained model that an arm descends from."""
        parent = self.parent_of(name)
        return self.first_student(parent) if parent else self.arms[name].student

    def arms_in_order(self) -> list[str]:
        """Each arm after those whose result it starts from or learns from."""
        order: TopologicalSorter[str] = TopologicalSorter({name: [] for name in self.arms})
        for name in self.arms:
            order.add(name, *self._waits_for(name))
        return list(order.static_order())

    def _waits_for(self, name: str) -> list[str]:
        teacher = self.teacher_of(name)
        return list(filter(None, [self.parent_of(name), teacher.arm if teacher else None]))

"""The stages of a job, and what each waits for."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kdhpc.errors import KdhpcError, did_you_mean
from kdhpc.spec.job import Job


@dataclass(frozen=True)
class Stage:
    kind: str  # prepare, teach, finalize, train, evaluate or report
    arm: str | None = None
    needs: tuple[str, ...] = ()  # stages that must have succeeded
    after: tuple[str, ...] = ()  # stages that must have ended, well or badly

    @property
    def name(self) -> str:
        return self.kind if self.arm is None else training_of(self.arm)

    @property
    def gpu(self) -> bool:
        return self.kind in ("teach", "train", "evaluate")

    def command(self, job_file: Path | str) -> list[str]:
        return [self.kind, str(job_file), *(["--arm", self.arm] if self.arm else [])]


def training_of(arm: str) -> str:
    return f"train-{arm}"


def stages_of(job: Job) -> list[Stage]:
    """In an order that can be run from first to last."""
    corpus = ("prepare",) if job.data or any(arm.data for arm in job.arms.values()) else ()
    cache = ("finalize",) if job.teaches else ()
    stages, teaching = [Stage("prepare")] if corpus else [], []
    taught_by = _trainings(job.teacher.arm if job.teacher else None)
    if job.teaches:
        teaching = [Stage("teach", needs=corpus + taught_by), Stage("finalize", needs=("teach",))]
    for name in job.arms_in_order():
        arm = job.arms[name]
        if arm.reads_cache or not taught_by:
            stages, teaching = stages + teaching, []
        # An arm that reads no targets does not wait for the teacher.
        models = _trainings(job.parent_of(name), arm.teacher.arm if arm.teacher else None)
        stages.append(Stage("train", name, (cache if arm.reads_cache else corpus) + models))
    evaluate = Stage("evaluate", needs=cache or corpus, after=_trainings(*job.arms))
    return [*stages, *teaching, evaluate, Stage("report", needs=("evaluate",))]


def stages_for(job: Job, names: Sequence[str]) -> list[Stage]:
    """Those that some arms need, with `evaluate` and `report`. An entry with seeds or a sweep names all its arms."""
    stages, wanted = stages_of(job), {"report"}
    for name in names:
        variants = [one for one, arm in job.arms.items() if (arm.seeds or arm.sweep) and one.startswith(f"{name}-")]
        if name not in job.arms and not variants:
            raise KdhpcError(f"The job has no arm '{name}'. {did_you_mean(name, job.arms)}")
        wanted.update(_trainings(*([name] if name in job.arms else variants)))
    for stage in reversed(stages):
        if stage.name in wanted:
            wanted.update(stage.needs)
    return [stage for stage in stages if stage.name in wanted]


def _trainings(*arms: str | None) -> tuple[str, ...]:
    return tuple(training_of(arm) for arm in dict.fromkeys(arms) if arm)

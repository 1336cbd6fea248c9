"""The stages of a job, and what each waits for."""

from dataclasses import dataclass
from pathlib import Path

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
    corpus: tuple[str, ...] = ()
    cache: tuple[str, ...] = ()
    stages, teaching = [], []
    if job.teacher is not None:
        corpus, cache = ("prepare",), ("finalize",)
        teacher = (training_of(job.teacher.arm),) if job.teacher.arm else ()
        stages = [Stage("prepare")]
        teaching = [Stage("teach", needs=(*corpus, *teacher)), Stage("finalize", needs=("teach",))]
    teacher_is_ready = not (job.teacher and job.teacher.arm)
    for name in job.arms_in_order():
        reads_cache, parent = job.arms[name].reads_cache, job.parent_of(name)
        if teacher_is_ready or reads_cache:
            stages, teaching = stages + teaching, []
        # An arm that reads no targets does not wait for the teacher.
        stages.append(
            Stage("train", name, (cache if reads_cache else corpus) + ((training_of(parent),) if parent else ()))
        )
    arms = tuple(training_of(name) for name in job.arms)
    return [
        *stages,
        *teaching,
        Stage("evaluate", needs=cache or corpus, after=arms),
        Stage("report", needs=("evaluate",)),
    ]

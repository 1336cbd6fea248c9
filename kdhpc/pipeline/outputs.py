"""Where each output lives. Its folder is named by a key of all that made it."""

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kdhpc.files import MANIFEST, file_digest, key_of, read_json
from kdhpc.pipeline.inputs import Inputs
from kdhpc.spec.arm import UNTRAINED, Arm
from kdhpc.spec.cache import Contents
from kdhpc.spec.data import DataSettings
from kdhpc.spec.job import Job
from kdhpc.spec.models import ModelSettings, TeacherSettings
from kdhpc.tasks.setup import ArmSetup, Scoring

if TYPE_CHECKING:
    from kdhpc.cache.plan import CacheSetup

# Raise one when its stage would make something else of the same inputs.
VERSIONS = {"corpus": 1, "targets": 1, "cache": 1, "arm": 1, "scores": 1}
CACHED_TASK, CACHED_SCORER = "kdhpc.tasks.cached.task:CachedTask", "kdhpc.tasks.cached.scorer:score"


class Outputs:
    def __init__(self, job: Job, store: Path, inputs: Inputs, job_file: str) -> None:
        self.job, self.store, self.inputs, self.job_file = job, store, inputs, job_file

    def _named(self, kind: str, *made_of: Any) -> Path:
        return self.store / f"{kind}-{key_of(VERSIONS[kind], *made_of)}"

    def untrained(self, model: ModelSettings) -> ModelSettings:
        """The model itself or, for an arm's result, the one that it descends from."""
        return self.job.first_student(model.arm) if model.arm else model

    def folder_of(self, model: ModelSettings) -> Path:
        return self.arm_folder(model.arm) / "model" if model.arm else self.inputs.model_folder(model)

    def weights_key(self, model: ModelSettings) -> str:
        return self.arm_folder(model.arm).name if model.arm else self.inputs.weights(model)

    def origin_of(self, model: ModelSettings) -> dict[str, Any]:
        if model.arm:
            return {"model": f"arm {model.arm}", "revision": None, "key": self.weights_key(model)}
        return {"model": model.model, "revision": self.inputs.revision(model), "key": self.weights_key(model)}

    def corpus_of(self, data: DataSettings, teacher: TeacherSettings) -> Path:
        tokenizer = self.inputs.tokenizer(self.untrained(teacher))
        return self._named("corpus", self.inputs.data_digest(data), tokenizer, data.keyed())

    def teacher_key(self, teacher: TeacherSettings) -> str:
        return key_of(self.weights_key(teacher), teacher.dtype, teacher.precision, teacher.config)

    @cached_property
    def corpus(self) -> Path:
        job = self.job
        return self.corpus_of(job.data, job.teacher) if job.data and job.teacher else self.cache / "corpus"

    @cached_property
    def pool(self) -> Path:
        assert self.job.teacher is not None
        return self._named("targets", self.teacher_key(self.job.teacher))

    @cached_property
    def cache(self) -> Path:
        if self.job.cache.path is not None:
            return Path(self.job.cache.path).expanduser().resolve()
        return self._named("cache", self.corpus.name, self.pool.name, self.job.contents.keyed())

    @cached_property
    def _given_cache_key(self) -> str:
        from kdhpc.cache.format import read_cache_manifest

        read_cache_manifest(self.cache)
        return file_digest(self.cache / MANIFEST)

    @cached_property
    def contents(self) -> Contents:
        """As the job asks, or as a cache that the job names was made, where the job does not ask."""
        if self.job.cache.path is None or not self._given_cache_key:
            return self.job.contents
        asked = self.job.cache.model_dump(include={"top_k", "min_p"}, exclude_unset=True)
        return Contents.model_validate(read_json(self.cache / MANIFEST)["contents"] | asked)

    def cache_setup(self) -> "CacheSetup":
        from kdhpc.cache.plan import CacheSetup

        teacher = self.job.teacher
        assert teacher is not None
        return CacheSetup(
            corpus=self.corpus,
            pool=self.pool,
            folder=self.cache,
            contents=self.contents,
            teacher_folder=self.folder_of(teacher),
            teacher=teacher,
            origin=self.origin_of(teacher),
            part_tokens=self.job.cache.part_tokens,
            job_file=self.job_file,
        )

    def student_of(self, name: str) -> ModelSettings:
        return self.job.arms[name].student.model_copy(update={"arm": self.job.parent_of(name)})

    def _lessons_key(self, reads_cache: bool) -> list[str]:
        if self.job.cache.path is not None:
            return [self._given_cache_key]
        return [self.corpus.name, self.pool.name] if reads_cache else [self.corpus.name]

    def _arm_stem(self, name: str) -> Path:
        """The arm's folder without `more_steps`."""
        arm: Arm = self.job.arms[name]
        settings = arm.keyed()
        settings["train"].pop("more_steps", None)
        reads = arm.needs(self.contents).keyed() if arm.reads_cache else None
        plugins = [self.inputs.plugin(reference) for reference in arm.plugins]
        student = self.weights_key(self.student_of(name))
        return self._named("arm", self._lessons_key(arm.reads_cache), reads, student, settings, plugins)

    def arm_folder(self, name: str) -> Path:
        stem, more = self._arm_stem(name), self.job.arms[name].train.more_steps
        return stem.with_name(f"{stem.name}+{more}") if more else stem

    def arm_setup(self, name: str) -> ArmSetup:
        arm, stem, student = self.job.arms[name], self._arm_stem(name), self.student_of(name)
        shorter = [
            f for f in self.store.glob(f"{stem.name}*") if int(f.name.partition("+")[2] or 0) < arm.train.more_steps
        ]
        teacher = self.origin_of(self.job.teacher) if self.job.teacher and arm.reads_cache else None
        return ArmSetup(
            name=name,
            arm=arm,
            task=arm.task or CACHED_TASK,
            folder=self.arm_folder(name),
            student_folder=self.folder_of(student),
            corpus=self.corpus,
            cache=self.cache,
            contents=self.contents,
            origin={"student": self.origin_of(student), "teacher": teacher},
            earlier=tuple(shorter),
        )

    def untrained_rows(self) -> dict[str, str]:
        """The report's rows for untrained students, each with the first arm that starts from it."""
        first: dict[str, str] = {}
        for name, arm in self.job.arms.items():
            if arm.student.arm is None:
                first.setdefault(key_of(self.weights_key(arm.student), arm.student.config), name)
        # The first student's row is always plain `untrained`.
        return {f"{UNTRAINED} ({name})" if number else UNTRAINED: name for number, name in enumerate(first.values())}

    def scorings(self) -> list[Scoring]:
        scorings = []
        for row, name in [*self.untrained_rows().items(), *zip(self.job.arms, self.job.arms, strict=True)]:
            setup, student = self.arm_setup(name), self.job.arms[name].student
            model = student if row != name else ModelSettings(arm=name)
            made_of = [self.weights_key(model), model.config, setup.arm.train.dtype]
            destination = self._named("scores", CACHED_SCORER, self._lessons_key(True), self.contents.keyed(), made_of)
            scorings.append(Scoring(row, CACHED_SCORER, self.folder_of(model), setup, destination))
        return scorings

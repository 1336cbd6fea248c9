"""Where each output lives. Its folder is named by a key of all that made it."""

from collections.abc import Mapping
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kdhpc.errors import KdhpcError
from kdhpc.files import MANIFEST, key_of
from kdhpc.model.config import merge_configs
from kdhpc.model.sizes import ModelSizes, model_sizes
from kdhpc.pipeline.inputs import Inputs, remembered
from kdhpc.spec.arm import Arm
from kdhpc.spec.job import Job
from kdhpc.spec.sections import Contents, DataSettings, ModelSettings, TeacherSettings
from kdhpc.training.arm import TASKS, ArmFolder, ArmSetup

if TYPE_CHECKING:
    from kdhpc.cache.plan import CacheSetup

# Raise one when its stage would make something else of the same inputs, or when its key comes to cover more. The
# output then gets a new name, and upgrade.py gives that name to the earlier targets and arms that are still right.
VERSIONS = {"corpus": 2, "targets": 1, "cache": 1, "arm": 2, "scores": 1}


class Outputs:
    def __init__(
        self, job: Job, store: Path, inputs: Inputs, job_file: str, versions: Mapping[str, int] = VERSIONS
    ) -> None:
        self.job, self.store, self.inputs, self.job_file, self.versions = job, store, inputs, job_file, versions
        self._stems: dict[str, Path] = {}

    def named(self, kind: str, *made_of: Any) -> Path:
        return self.store / f"{kind}-{key_of(self.versions[kind], *made_of)}"

    @cached_property
    def earlier(self) -> list["Outputs"]:
        """The same job as earlier versions of kdhpc named its outputs, the newest first."""
        kinds = [kind for kind in self.versions if kind != "scores"]  # scores of an earlier version are never kept
        choices = product(*(range(self.versions[kind], 0, -1) for kind in kinds))
        versions = [{**self.versions, **dict(zip(kinds, choice, strict=True))} for choice in choices]
        return [Outputs(self.job, self.store, self.inputs, self.job_file, older) for older in versions[1:]]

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

    def sizes_of(self, model: ModelSettings) -> ModelSizes:
        return model_sizes(self.inputs.model_folder(self.untrained(model)), self.overrides_of(model))

    def overrides_of(self, model: ModelSettings) -> dict[str, Any]:
        """Of its config, with those that the arms before it were saved with."""
        return merge_configs(self.overrides_of(self.student_of(model.arm)), model.config) if model.arm else model.config

    def corpus_of(self, data: DataSettings, teacher: TeacherSettings) -> Path:
        """An arm's own corpus leaves out the job's held-out rows, and so depends on the job's corpus."""
        made_of = self._corpus_inputs(data, teacher)
        job = self.job
        is_the_jobs = job.data and job.teacher and made_of == self._corpus_inputs(job.data, job.teacher)
        if self.versions["corpus"] > 1 and not is_the_jobs:
            made_of.append(self._given_cache["key"] if job.cache.path else self.corpus.name)
        return self.named("corpus", *made_of)

    def _corpus_inputs(self, data: DataSettings, teacher: TeacherSettings) -> list[str]:
        return [self.job.task, self.inputs.data_digest(data), self.inputs.tokenizer(self.untrained(teacher))]

    def corpus_for(self, arm: Arm) -> Path:
        return self.corpus_of(arm.data, arm.teacher) if arm.data and arm.teacher else self.corpus

    def teacher_key(self, teacher: TeacherSettings) -> str:
        return key_of(self.weights_key(teacher), teacher.dtype, teacher.precision, teacher.config)

    @cached_property
    def corpora(self) -> dict[Path, tuple[DataSettings, TeacherSettings]]:
        """All that `prepare` makes: the job's, and on-policy arms' own."""
        owners: list[Job | Arm] = [self.job, *self.job.arms.values()]
        return {self.corpus_of(o.data, o.teacher): (o.data, o.teacher) for o in owners if o.data and o.teacher}

    @cached_property
    def corpus(self) -> Path:
        if self.job.data and self.job.teacher:
            return self.corpus_of(self.job.data, self.job.teacher)
        return self.cache / "corpus"

    @cached_property
    def pool(self) -> Path:
        assert self.job.teacher is not None
        return self.named("targets", self.job.task, self.teacher_key(self.job.teacher))

    @cached_property
    def cache(self) -> Path:
        if self.job.cache.path is not None:
            return self.inputs.place(self.job.cache.path)
        return self.named("cache", self.corpus.name, self.pool.name, self.contents.keyed())

    @cached_property
    def _given_cache(self) -> dict[str, Any]:
        from kdhpc.cache.format import read_cache_manifest

        return read_cache_manifest(self.cache)

    def student_of(self, name: str) -> ModelSettings:
        return self.job.arms[name].student.model_copy(update={"arm": self.job.parent_of(name)})

    @cached_property
    def arms(self) -> dict[str, Arm]:
        """The job's, with the defaults that depend on the models and on the work that the output holds."""
        arms, teacher = dict(self.job.arms), self.job.teacher
        for name, arm in arms.items():
            if any(term.kind == "hidden" and not term.layers for term in arm.loss.values()):
                if teacher is None:
                    raise KdhpcError(f"arms.{name}: with 'cache.path', the loss 'hidden' needs its 'layers'.")
                arms[name] = arm.with_default_layers(
                    *(self.sizes_of(m).layers for m in (self.student_of(name), teacher))
                )
            if arm.has_default_lora_rate and (self.versions["arm"] == 1 or self._began_under_version_1(name)):
                arms[name] = arms[name].with_first_lora_rate()
        return arms

    def _began_under_version_1(self, name: str) -> bool:
        """A yes is remembered, so that the arm keeps its name when that first folder is cleaned away."""
        if not any(self.store.glob("arm-*")):
            return False
        stem = self.earlier[-1].arm_stem(name).name
        note, kin = self.store / "inputs" / f"begun-{stem}.json", map(ArmFolder, self.store.glob(f"{stem}*"))
        has_work = any(arm.checkpoints() or (arm.path / MANIFEST).exists() for arm in kin)
        return remembered(note, lambda: True) if has_work else note.exists()

    @cached_property
    def contents(self) -> Contents:
        """What the cache must hold: its own settings, and all that the arms read. Or what a given cache does hold."""
        asked = self.job.cache.model_dump(include=set(Contents.model_fields), exclude_unset=True)
        if self.job.cache.path is not None:
            narrower = {name: asked[name] for name in ("top_k", "min_p") if name in asked}
            return Contents.model_validate(self._given_cache["contents"] | narrower)
        arms = [arm for arm in self.arms.values() if arm.reads_cache]
        # For decisions the logits are stored, which serve every temperature.
        temperatures = [t for arm in arms for t in arm.temperatures if self.job.task == "chat"]
        derived = {
            "temperatures": sorted({1.0, *asked.get("temperatures", ()), *temperatures}),
            "last_hidden": self.job.cache.last_hidden or any(arm.reads_last_hidden for arm in arms),
            "layers": sorted({*self.job.cache.layers, *(layer for arm in arms for layer in arm.teacher_layers)}),
        }
        return Contents.model_validate(asked | derived)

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

    def lessons_key(self, with_targets: bool) -> list[str]:
        """The job's conversations, and the teacher whose targets go with them."""
        if self.job.cache.path is not None:
            return [self._given_cache["key"]]
        return [self.corpus.name, self.pool.name] if with_targets else [self.corpus.name]

    def world_key(self, arm: Arm) -> list[Any]:
        """All that an arm learns from: conversations, targets or a live teacher, and plug-ins."""
        digest = self.inputs.imports if self.versions["arm"] > 1 else self.inputs.plugin
        plugins = [digest(reference) for reference in arm.plugins]
        if arm.data and arm.teacher:
            return [self.corpus_of(arm.data, arm.teacher).name, self.teacher_key(arm.teacher), plugins]
        return [self.lessons_key(arm.reads_cache), arm.reads_cache and arm.needs(self.contents).keyed(), plugins]

    def arm_stem(self, name: str) -> Path:
        """The arm's folder without `more_steps`."""
        if name not in self._stems:
            arm, student = self.arms[name], self.student_of(name)
            settings = arm.keyed()
            settings["train"].pop("more_steps", None)
            made_of: list[Any] = [self.world_key(arm), self.weights_key(student), settings]
            if self.versions["arm"] > 1:
                made_of.append(None if student.arm else self.inputs.side_files(student))
                if arm.task and arm.reads_cache:  # a user's task may read all that the cache holds
                    made_of += [self.contents.keyed("temperatures"), self.job.cache.temperatures]
            self._stems[name] = self.named("arm", *made_of)
        return self._stems[name]

    def arm_folder(self, name: str) -> Path:
        stem, more = self.arm_stem(name), self.arms[name].train.more_steps
        return stem.with_name(f"{stem.name}+{more}") if more else stem

    def arm_setup(self, name: str) -> ArmSetup:
        arm, student, teacher = self.arms[name], self.student_of(name), self.job.teacher_of(name)
        kin = self.store.glob(f"{self.arm_stem(name).name}*")
        return ArmSetup(
            name=name,
            arm=arm,
            task=arm.task or TASKS["on_policy" if arm.on_policy else self.job.task],
            folder=self.arm_folder(name),
            student_folder=self.folder_of(student),
            corpus=self.corpus_for(arm),
            cache=self.cache if self.job.teaches or self.job.cache.path else None,
            contents=self.contents,
            teacher_folder=self.folder_of(arm.teacher) if arm.teacher else None,
            origin={"student": self.origin_of(student), "teacher": teacher and self.origin_of(teacher)},
            earlier=tuple(folder for folder in kin if int(folder.name.partition("+")[2] or 0) < arm.train.more_steps),
        )

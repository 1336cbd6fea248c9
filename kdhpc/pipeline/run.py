"""A job file opened for work: its stages, which of them are done, and its settings frozen for other processes."""

import contextlib
import os
import time
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from kdhpc.errors import KdhpcError, did_you_mean
from kdhpc.files import MANIFEST, key_of, new_file, read_json
from kdhpc.pipeline import upgrade
from kdhpc.pipeline.inputs import Inputs
from kdhpc.pipeline.integrity import Integrity
from kdhpc.pipeline.links import Links, stored_name
from kdhpc.pipeline.outputs import VERSIONS, Outputs
from kdhpc.pipeline.scorings import scorings_of
from kdhpc.pipeline.stage import Stage, stages_of
from kdhpc.spec.job import Job
from kdhpc.spec.sections import ModelSettings
from kdhpc.spec.settings import FROZEN, read_settings, validate
from kdhpc.training.arm import ArmFolder, Scoring

REPORTS = ("report.json", "report.html")


class Run:
    def __init__(
        self,
        settings: dict[str, Any],
        job_file: str,
        pins: dict[str, Any] | None = None,
        versions: Mapping[str, int] = VERSIONS,
    ) -> None:
        self.settings, self.job_file = settings, job_file
        self.job = validate(Job, settings, job_file)
        self.is_frozen = pins is not None
        self.cwd = Path.cwd()
        self.output = Path(self.job.output).expanduser().resolve()
        self.store = self.output / "store"
        self.links = Links(self.output, self.store, self.job, job_file)
        self.inputs = Inputs(self.store / "inputs", pins, self.links.resolve)
        self.outputs = Outputs(self.job, self.store, self.inputs, job_file, versions)
        self.integrity = Integrity(self.inputs)
        self._has_carried_over = False

    @classmethod
    def open(cls, job_file: Path, overrides: Sequence[str] = ()) -> "Run":
        """A frozen job file also brings back the working directory, where its relative paths start. One that was
        queued before an upgrade keeps the names that its outputs had then."""
        settings = read_settings(job_file, overrides)
        if frozen := settings.pop(FROZEN, None):
            os.chdir(frozen["cwd"])
            versions = {kind: min(now, frozen.get("versions", {}).get(kind, 1)) for kind, now in VERSIONS.items()}
            return cls(settings, frozen["job_file"], frozen["pins"], versions)
        return cls(settings, str(job_file))

    @cached_property
    def earlier(self) -> list["Run"]:
        """The same job as earlier versions of kdhpc named its outputs."""
        return [Run(self.settings, self.job_file, self.inputs.pins, old.versions) for old in self.outputs.earlier]

    def models(self) -> list[ModelSettings]:
        """All that the job loads from a folder or the hub."""
        named = [self.job.teacher, *(model for arm in self.job.arms.values() for model in (arm.student, arm.teacher))]
        return list({(m.model, m.revision): m for m in named if m is not None and m.arm is None}.values())

    def fetch(self) -> None:
        for model in self.models():
            self.inputs.fetch(model)

    def freeze(self, only_looks: bool = False) -> Path:
        """A job file that means the same whatever later happens to the original, the hub or the working directory.

        It is also the record by which `clean` and `results` know a job file's runs. One that `only_looks` does not
        count as a run, and neither does going on with a frozen one.
        """
        self.fetch()
        keys = [self.stage_key(stage) for stage in self.stages()]  # pins all that the keys are made of
        frozen = {"cwd": str(self.cwd), "job_file": self.job_file, "versions": dict(self.outputs.versions)}
        arms = {name: self.arm(name).path.name for name in self.job.arms}
        frozen |= {"keys": keys, "uses": self.uses(), "arms": arms, "pins": self.inputs.pins}
        name = key_of(yaml.safe_dump(self.settings | {FROZEN: frozen}, sort_keys=False))
        text = yaml.safe_dump(self.settings | {FROZEN: frozen | {"time": time.time()}}, sort_keys=False)
        path = self.store / ("looks" if only_looks or self.is_frozen else "jobs") / f"{name}.yaml"
        with new_file(path) as temporary:
            temporary.write_text(text, encoding="utf-8")
        return path

    def uses(self) -> list[str]:
        """The folders of the store that it reads or writes."""
        outputs = self.outputs
        folders = [*outputs.corpora, outputs.cache, *([outputs.pool] if self.job.teacher else [])]
        folders += [*map(outputs.arm_folder, self.job.arms), *(scoring.destination for scoring in self.scorings())]
        folders += [self.report_file]
        folders += [path.resolve() for path in self.paths_used()]  # it may name an earlier result as a model or cache
        names = set(filter(None, (stored_name(self.store, folder) for folder in folders)))
        if upgrade.is_pending(outputs):  # it may come to use all that it had before
            before = (name for old in self.earlier for name in old.uses() if not name.startswith("report-"))
            names.update(name for name in before if (self.store / name).exists())
        return sorted(names)

    @property
    def corpus_folder(self) -> Path:
        return self.outputs.corpus

    @property
    def report_file(self) -> Path:
        return self.store / f"report-{self.stage_key(Stage('report'))}" / REPORTS[0]

    @property
    def report_link(self) -> Path:
        """`report_file` by its short name, unless other settings own that name by now."""
        link = self.output / REPORTS[0]
        return link if link.resolve() == self.report_file.resolve() else self.report_file

    def scorings(self) -> list[Scoring]:
        return scorings_of(self.outputs)

    def stages(self) -> list[Stage]:
        return stages_of(self.job)

    def stage(self, kind: str, arm: str | None = None) -> Stage:
        for stage in self.stages():
            if (stage.kind, stage.arm) == (kind, arm):
                return stage
        if arm is not None:
            raise KdhpcError(f"{self.job_file} has no arm '{arm}'. {did_you_mean(arm, self.job.arms)}")
        raise KdhpcError(f"{self.job_file} needs no `{kind}` stage.")

    def stage_key(self, stage: Stage) -> str:
        if stage.kind == "prepare":
            made = list(self.outputs.corpora)
        elif stage.kind in ("teach", "finalize"):
            made = [self.outputs.cache]
        elif stage.arm is not None:
            made = [self.outputs.arm_folder(stage.arm)]
        else:
            made = [scoring.destination for scoring in self.scorings()]
        shown = [list(self.job.arms), self.job.report.keyed()] if stage.kind == "report" else None
        return key_of(stage.kind, [path.name for path in made], shown)

    def is_done(self, stage: Stage) -> bool:
        """Whether its output is there and sound."""
        if stage.kind != "prepare" and not self._has_carried_over:
            self._has_carried_over = True
            with contextlib.suppress(OSError):  # someone else's output may be read-only
                upgrade.carry_over(self.outputs)
        if stage.kind == "prepare":
            return not any(map(self.integrity.corpus_fault, self.outputs.corpora))
        if stage.kind in ("teach", "finalize"):
            from kdhpc.cache.format import CORPUS, is_finished

            if stage.kind == "teach":
                return is_finished(self.outputs.cache) or not self.unfinished_tasks(1)
            return is_finished(self.outputs.cache) and not self.integrity.corpus_fault(self.outputs.cache / CORPUS)
        if stage.arm is not None:
            return not self.integrity.arm_fault(self.arm(stage.arm))
        if stage.kind == "evaluate":
            scored = not any(map(self.integrity.scores_fault, self.scorings()))
            return scored and not any(self.integrity.arm_fault(self.arm(name)) for name in self.job.arms)
        try:
            is_complete = read_json(self.report_file).get("key") == self.stage_key(stage)
        except (FileNotFoundError, ValueError):
            return False
        return is_complete and self.report_file.with_name(REPORTS[1]).exists()

    def arm(self, name: str) -> ArmFolder:
        return ArmFolder(self.outputs.arm_folder(name))

    def unfinished_tasks(self, tasks: int) -> list[int]:
        """The teacher's array tasks that have parts to write: all of them, until the parts can be planned."""
        from kdhpc.cache.plan import missing_parts, plan_parts

        setup = self.outputs.cache_setup()
        if self.integrity.corpus_fault(setup.corpus) or not setup.teacher_folder.exists():
            return list(range(tasks))
        plan, missing = plan_parts(setup), set(missing_parts(setup))
        return [task for task in range(tasks) if missing.intersection(plan.share(task, tasks))]

    def progress_mark(self, stage: Stage, task: int = 0, tasks: int = 1) -> int:
        """A number that grows whenever the stage saves work."""
        if stage.kind == "teach" and self.is_done(self.stage("prepare")):
            from kdhpc.cache.plan import written_parts

            return written_parts(self.outputs.cache_setup(), task, tasks)
        if stage.kind == "finalize":
            return len(list(self.outputs.cache.glob("parts/[!.]*")))
        if stage.arm is not None:
            return max(self.arm(stage.arm).checkpoints(), default=0)
        return sum(s.destination.exists() for s in self.scorings()) if stage.kind == "evaluate" else 0

    def paths_used(self) -> list[Path]:
        """Files and folders, also as the job names them, so that a container can follow every link on the way."""
        from kdhpc.data.sources import converters

        paths = [self.cwd, self.output, Path(self.job.output).expanduser().absolute()]
        for model in self.models():
            folder = self.inputs.model_folder(model)
            paths += [folder, *(file for file in folder.iterdir() if file.is_symlink())]
            if (named := Path(str(model.model)).expanduser()).is_dir():
                paths.append(named.absolute())
        for data, _ in self.outputs.corpora.values():
            paths += [file.absolute() for file in self.inputs.data_files(data)]
        if self.job.cache.path:
            paths += [Path(self.job.cache.path).expanduser().absolute(), self.outputs.cache]
        plugins = {plugin for arm in self.job.arms.values() for plugin in arm.plugins}
        plugins.update(plugin for data, _ in self.outputs.corpora.values() for plugin in converters(data))
        paths += [file.parent for plugin in plugins for file in self.inputs.modules(plugin).values()]
        return sorted(set(paths))

    def link_results(self, arms: Collection[str] | None = None) -> None:
        """For a command that starts work: points the names under `output` at the current keys, finished or not, so
        that none is stale. If it trains only some `arms`, the others' names stay with their finished results."""
        self.fetch()  # first, since the job's own paths may pass through these links
        upgrade.carry_over(self.outputs)
        undecided = upgrade.is_pending(self.outputs)
        targets = self.link_targets()
        for name in self.job.arms:
            link = self.links.arm(name)
            left_out = arms is not None and name not in arms and not (targets[link] / MANIFEST).exists()
            if (left_out and (link / MANIFEST).exists()) or (undecided and self.is_linked_as_before(name)):
                del targets[link]
        self.move_links(targets)

    def link_targets(self) -> dict[Path, Path]:
        cache, corpus = self.output / "cache", self.outputs.corpus
        if self.job.cache.path and cache.is_symlink() and not self.links.is_ours(cache):
            corpus = cache / "corpus"  # the user's own link, which the job may name
        targets = {self.output / "corpus": corpus, cache: self.outputs.cache}
        targets |= {self.output / name: self.report_file.with_name(name) for name in REPORTS}
        return targets | {self.links.arm(name): self.outputs.arm_folder(name) for name in self.job.arms}

    def move_links(self, targets: Mapping[Path, Path]) -> None:
        files = [file for data, _ in self.outputs.corpora.values() for file in self.inputs.data_files(data)]
        self.links.move(targets, files)

    def is_linked_as_before(self, arm: str) -> bool:
        """Whether the arm's name leads to what an earlier kdhpc made of the same settings."""
        target = self.links.target(self.links.arm(arm))
        return any(target == old.arm_folder(arm) for old in self.outputs.earlier)

    def log_file(self, stage: Stage, task: int = 0) -> Path:
        return self.output / "logs" / (f"teach-{task}.log" if stage.kind == "teach" else f"{stage.name}.log")

    def state_folder(self, stage: Stage) -> Path:
        return self.store / "state" / f"{stage.kind}-{self.stage_key(stage)}"

"""A job file opened for work: its stages, which of them are done, and its settings frozen for other processes."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from kdhpc.errors import KdhpcError, did_you_mean
from kdhpc.files import MANIFEST, key_of, new_file, point, read_json
from kdhpc.pipeline.graph import Stage, stages_of
from kdhpc.pipeline.inputs import Inputs
from kdhpc.pipeline.outputs import Outputs
from kdhpc.pipeline.scorings import scorings_of
from kdhpc.plugins import plugin_source
from kdhpc.spec.job import Job
from kdhpc.spec.load import read_settings, validate
from kdhpc.spec.models import ModelSettings
from kdhpc.tasks.setup import Scoring

FROZEN = "frozen"  # the section that a frozen job file has beside the settings
REPORTS = ("report.json", "report.html")


class Run:
    def __init__(self, settings: dict[str, Any], job_file: str, pins: dict[str, Any] | None = None) -> None:
        self.settings, self.job_file = settings, job_file
        self.job = validate(Job, settings, job_file)
        self.is_frozen = pins is not None
        self.cwd = Path.cwd()
        self.output = Path(self.job.output).expanduser().resolve()
        self.store = self.output / "store"
        self.inputs = Inputs(self.store / "inputs", pins)
        self.outputs = Outputs(self.job, self.store, self.inputs, job_file)

    @classmethod
    def open(cls, job_file: Path, overrides: Sequence[str] = ()) -> "Run":
        """A frozen job file also brings back the working directory, where its relative paths start."""
        settings = read_settings(job_file, overrides)
        if frozen := settings.pop(FROZEN, None):
            os.chdir(frozen["cwd"])
            return cls(settings, frozen["job_file"], frozen["pins"])
        return cls(settings, str(job_file))

    def models(self) -> list[ModelSettings]:
        """All that the job loads from a folder or the hub."""
        named = [self.job.teacher, *(model for arm in self.job.arms.values() for model in (arm.student, arm.teacher))]
        return list({(m.model, m.revision): m for m in named if m is not None and m.arm is None}.values())

    def fetch(self) -> None:
        for model in self.models():
            self.inputs.fetch(model)

    def freeze(self, only_looks: bool = False) -> Path:
        """A job file that means the same whatever later happens to the original, the hub or the working directory.

        `clean` keeps the results of a job file's last run, and one that `only_looks` does not count as a run.
        """
        from kdhpc.pipeline.cleaning import uses

        self.fetch()
        keys = [self.stage_key(stage) for stage in self.stages()]  # pins all that the keys are made of
        frozen = {"cwd": str(self.cwd), "job_file": self.job_file, "pins": self.inputs.pins}
        frozen |= {"keys": keys, "uses": uses(self)}  # for `clean`
        text = yaml.safe_dump(self.settings | {FROZEN: frozen}, sort_keys=False)
        path = self.store / ("looks" if only_looks else "jobs") / f"{key_of(keys, text)}.yaml"
        with new_file(path) as temporary:
            temporary.write_text(text, encoding="utf-8")
        return path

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
        return link if link.resolve() == self.report_file else self.report_file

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
        if stage.kind == "prepare":
            return all((corpus / MANIFEST).exists() for corpus in self.outputs.corpora)
        if stage.kind in ("teach", "finalize"):
            from kdhpc.cache.format import is_finished

            return is_finished(self.outputs.cache) or (stage.kind == "teach" and not self.unfinished_tasks(1))
        if stage.arm is not None:
            return (self.outputs.arm_folder(stage.arm) / MANIFEST).exists()
        if stage.kind == "evaluate":
            return all(scoring.destination.exists() for scoring in self.scorings())
        return self.report_file.exists() and read_json(self.report_file).get("key") == self.stage_key(stage)

    def unfinished_tasks(self, tasks: int) -> list[int]:
        """The teacher's array tasks that have parts to write: all of them, until the parts can be planned."""
        from kdhpc.cache.missing import missing_parts
        from kdhpc.cache.plan import plan_parts

        setup = self.outputs.cache_setup()
        if not ((setup.corpus / MANIFEST).exists() and setup.teacher_folder.exists()):
            return list(range(tasks))
        plan, missing = plan_parts(setup), set(missing_parts(setup))
        return [task for task in range(tasks) if missing.intersection(plan.share(task, tasks))]

    def progress_mark(self, stage: Stage, task: int = 0, tasks: int = 1) -> int:
        """A number that grows whenever the stage saves work."""
        if stage.kind == "teach" and self.is_done(self.stage("prepare")):
            from kdhpc.cache.missing import written_parts

            return written_parts(self.outputs.cache_setup(), task, tasks)
        if stage.arm is not None:
            from kdhpc.training.layout import ArmFolder

            return max(ArmFolder(self.outputs.arm_folder(stage.arm)).checkpoints(), default=0)
        return sum(s.destination.exists() for s in self.scorings()) if stage.kind == "evaluate" else 0

    def paths_used(self) -> list[Path]:
        paths = [self.cwd, self.output]
        for model in self.models():
            folder = self.inputs.model_folder(model)
            paths += [folder, *(file.resolve().parent for file in folder.iterdir() if file.is_symlink())]
        for file in (file for data, _ in self.outputs.corpora.values() for file in self.inputs.data_files(data)):
            paths += [file.absolute().parent, file.resolve().parent]
        if self.job.cache.path:
            paths += [Path(self.job.cache.path).expanduser().absolute(), self.outputs.cache]
        paths += [plugin_source(plugin).parent for arm in self.job.arms.values() for plugin in arm.plugins]
        return sorted(set(paths))

    def link_results(self) -> None:
        """Points the names under `output` at the current keys, finished or not, so that none is stale."""
        point(self.output / "corpus", self.outputs.corpus)
        point(self.output / "cache", self.outputs.cache)
        for name in REPORTS:
            point(self.output / name, self.report_file.with_name(name))
        for name in self.job.arms:
            point(self.output / "arms" / name, self.outputs.arm_folder(name))

    def log_file(self, stage: Stage, task: int = 0) -> Path:
        return self.output / "logs" / (f"teach-{task}.log" if stage.kind == "teach" else f"{stage.name}.log")

    def state_folder(self, stage: Stage) -> Path:
        return self.store / "state" / f"{stage.kind}-{self.stage_key(stage)}"

"""report: which arm won, as report.json and report.html. It shows whatever is there so far.

Gathers what the report shows.
"""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from kdhpc.evaluations.evaluation import Scores
from kdhpc.files import MANIFEST, key_of, new_file, read_json, write_json
from kdhpc.pipeline.links import REPORTS
from kdhpc.pipeline.scorings import scorings_of
from kdhpc.pipeline.stage import REPORT, SCORES, Stage
from kdhpc.plugins import load_plugin
from kdhpc.reporting import sections as background
from kdhpc.reporting import sections as results
from kdhpc.reporting.blocks import Section
from kdhpc.reporting.page import render
from kdhpc.reporting.sections import ArmFacts, RunFacts, StageFacts
from kdhpc.reporting.verdict import Sample, Verdict, decide
from kdhpc.spec.arm import TEACHER, Arm, without_seed
from kdhpc.spec.job import Job
from kdhpc.spec.sections import ModelSettings
from kdhpc.training.arm import LOGS, SCORERS, ArmFolder, Scoring
from kdhpc.training.metrics import read_lines

FORMAT_VERSION = 1
SECTIONS = {
    SCORERS["on_policy"]: "kdhpc.tasks.on_policy.section:section",
    SCORERS["decision"]: "kdhpc.tasks.decision.section:section",
}


class Report(Stage):
    kind, summarizes, always_runs = "report", True, True

    def reads(self) -> list[str]:
        return [SCORES]

    def makes(self) -> list[str]:
        return [REPORT]

    def key(self) -> str:
        scores = [folder.name for name in self.needs for folder in self.graph[name].folders()]
        return key_of(self.kind, scores, [list(self.job.arms), self.job.report.keyed()])

    def folders(self) -> list[Path]:
        return [self.store / f"report-{self.key()}"]

    def links(self) -> dict[Path, Path]:
        return {self.output / name: self.folders()[0] / name for name in REPORTS}

    def is_done(self) -> bool:
        figures, page = self.links().values()
        try:
            return read_json(figures).get("key") == self.key() and page.exists()
        except (FileNotFoundError, ValueError):
            return False

    def get_ready(self) -> None:
        """It shows whatever is there."""

    def run(self, mesh: None, task: int, tasks: int) -> None:
        write_report(self)


def report(run: RunFacts, scorings: Sequence[Scoring], output: Path, key: str | None) -> None:
    """`key` marks a report that is complete."""
    by_scorer: dict[str, dict[str, Scores]] = {}
    samples: dict[str, dict[str, Sample]] = {}
    for scoring in scorings:
        if scoring.destination.exists():
            scores = by_scorer.setdefault(scoring.scorer, {})[scoring.row] = Scores.read(scoring.destination)
            own = {name: Sample(scores.groups, scores.sums[name], scores.counts[name]) for name in scores.means()}
            samples.setdefault(scoring.row, {}).update(own)
    means = {
        row: {name: sample.mean if math.isfinite(sample.mean) else None for name, sample in metrics.items()}
        for row, metrics in samples.items()
    }
    untrained = [row for row in samples if row not in run.arms and row != TEACHER]
    verdict = decide(samples, run.families, untrained, run.settings)
    cached = by_scorer.get(SCORERS["chat"], {})
    kl = next((scores.extras["kl"] for scores in cached.values() if "kl" in scores.sums), None)

    sections = [
        results.held_out(means, kl),
        results.curves(run.arms),
        results.by_kind(means),
        *(load_plugin(SECTIONS[scorer])(scores) for scorer, scores in by_scorer.items() if scorer in SECTIONS),
        background.cost(run.stages),
        background.corpus_statistics(run.corpora),
        *_furthest_turns(run, verdict, scorings, cached),
        background.differences(run.arms),
        background.origins(run),
    ]
    fallbacks = background.fallbacks(run.stages)
    with new_file(output / "report.html") as temporary:
        temporary.write_bytes(render(run.title, verdict, sections, run.families, fallbacks))
    hours = {stage.name: background.gpu_hours(stage) for stage in run.stages}
    facts = {"arms": means, "verdict": asdict(verdict), "kl": kl, "gpu_hours": hours, "fallbacks": fallbacks}
    write_json(output / "report.json", {"format_version": FORMAT_VERSION, "key": key, **facts})


def _furthest_turns(
    run: RunFacts, verdict: Verdict, scorings: Sequence[Scoring], cached: Mapping[str, Scores]
) -> Iterator[Section]:
    """Of the best arm's first seed. Its student carries the corpus's tokenizer."""
    for scoring in scorings:
        row = scoring.row
        if (
            scoring.scorer == SCORERS["chat"]
            and row in cached
            and row in run.arms
            and run.families[row] == verdict.best
            and scoring.setup.corpus in run.corpora.values()
            and any(stage.name == f"train-{row}" and stage.done for stage in run.stages)
        ):
            tokenizer = scoring.model_folder / "tokenizer.json"
            yield results.furthest_turns(row, cached[row].extras["furthest"], scoring.setup.corpus, tokenizer)
            return


def write_report(run: Stage) -> None:
    complete = all(run.graph[name].is_done() for name in run.needs)
    stages = [stage for stage in run.graph.values() if stage is not run]
    facts = RunFacts(
        title=run.job.output,
        settings=run.job.report,
        arms={name: _arm(run, name) for name in run.job.arms},
        stages=[StageFacts(s.name, s.is_done(), s.attempts(), _made(s)) for s in stages],
        corpora={owner: folder for folder, owner in _corpora(run).items() if not run.integrity.corpus_fault(folder)},
        origins=_origins(run),
    )
    scorings = [scoring for scoring in scorings_of(run.outputs) if not run.integrity.scores_fault(scoring)]
    report(facts, scorings, run.folders()[0], run.key() if complete else None)


def _curves(arm: ArmFolder, log: str) -> list[dict[str, Any]]:
    """From the log or, if that is damaged, from a checkpoint's copy."""
    for folder in [arm.path, *reversed(arm.checkpoints().values())]:
        with contextlib.suppress(ValueError):
            return read_lines(folder / log)
    return []


def _arm(run: Stage, name: str) -> ArmFacts:
    arm = run.outputs.arms[name]
    settings = arm.model_dump(mode="json")
    for term, loss in arm.loss.items():  # a term's defaults would each count as a difference from arms without it
        own = loss.model_dump(mode="json", exclude_defaults=True, exclude={"kind"} if loss.kind == term else None)
        settings["loss"][term] = own | {"weight": loss.weight}
    for section in ("on_policy", "think", "decision", "teacher", "data"):
        if (own := getattr(arm, section)) and not all(getattr(other, section) for other in run.job.arms.values()):
            settings[section] = own.model_dump(mode="json", exclude_defaults=True)
    folder = ArmFolder(run.outputs.arm_folder(name))
    return ArmFacts(without_seed(name, arm), settings, *(_curves(folder, log) for log in LOGS))


def _corpora(run: Stage) -> dict[Path, str]:
    owners = {run.outputs.corpus: "the job"}
    for name, arm in run.job.arms.items():
        owners.setdefault(run.outputs.arm_setup(name).corpus, without_seed(name, arm))
    return owners


def _made(stage: Stage) -> dict[str, Any] | None:
    for folder in stage.folders():
        with contextlib.suppress(FileNotFoundError, ValueError, KeyError):  # unfinished or damaged
            return read_json(folder / MANIFEST)["made"]
    return None


def _origins(run: Stage) -> dict[str, dict[str, Any]]:
    job, outputs = run.job, run.outputs
    origins: dict[str, dict[str, Any]] = {}

    def add(role: str, owner: str, origin: dict[str, Any]) -> None:
        if origin not in (known for label, known in origins.items() if label.startswith(role)):
            origins[f"{role} of {owner}" if role in origins else role] = origin

    if job.cache.path:
        manifest = read_json(outputs.cache / MANIFEST)
        add("cache", "", {"model": job.cache.path, "key": manifest["key"]})
        add("teacher", "", manifest["origin"])
    owners: list[tuple[str, Job | Arm]] = [(without_seed(name, arm), arm) for name, arm in job.arms.items()]
    for owner, section in [("", job), *owners]:
        if section.data:
            data = run.inputs.data(section.data)
            sources = [*data.path, *(data.eval_path or ())]
            names = ", ".join(source.path + (f"@{source.revision}" if source.revision else "") for source in sources)
            add("data", owner, {"model": names, "key": run.inputs.data_digest(section.data)})
        models: dict[str, ModelSettings | None] = {"teacher": section.teacher}
        for role, model in (models | {"student": section.student if owner else None}).items():
            if model and not model.arm:
                add(role, owner, outputs.origin_of(model))
    return origins

"""What an output folder holds under any settings: the runs that it has seen, and their finished models.

Each run leaves its frozen job file in the store, which lists the folders that it uses. Those records, the arms'
manifests and the reports are all that is read, so results can be listed when the data and the models are gone.
"""

import contextlib
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from kdhpc.errors import KdhpcError, printable
from kdhpc.files import KEY, MANIFEST, read_json
from kdhpc.pipeline import upgrade
from kdhpc.pipeline.inputs import Inputs
from kdhpc.pipeline.integrity import Integrity
from kdhpc.pipeline.links import REPORTS, STORED
from kdhpc.pipeline.run import Run
from kdhpc.spec.arm import Arm, task_sections
from kdhpc.spec.sections import LossTerm, StudentSettings, TrainSettings
from kdhpc.spec.settings import FROZEN, Settings, read_settings, validate
from kdhpc.training.arm import ArmFolder

MOST_NAMED = 5  # results of other settings, in one message


@dataclass(frozen=True)
class Record:
    """One run, as its frozen job file describes it."""

    job_file: Path  # where it is now, if it can be found
    settings: dict[str, Any]  # with the overrides
    keys: list[str]  # of its stages
    uses: list[str]  # folders of the store
    arms: dict[str, str]  # the folder of each; an earlier kdhpc did not record them
    best: list[str]  # the arms with `train.result: best`
    time: float
    is_run: bool  # or only a look, such as `report`
    frozen: Path


def read_records(output: Path) -> list[Record]:
    """Oldest first."""
    records = []
    for path in [*output.glob("store/jobs/*.yaml"), *output.glob("store/looks/*.yaml")]:
        if re.fullmatch(KEY, path.stem):
            try:
                settings = read_settings(path)
                frozen = settings.pop(FROZEN)
                job_file = _find_job_file(Path(frozen["cwd"]), frozen["job_file"], settings["output"], output)
                time, is_run = frozen.get("time", path.stat().st_mtime), path.parent.name == "jobs"
                made = frozen["keys"], frozen["uses"], frozen.get("arms", {}), frozen.get("best", [])
                records.append(Record(job_file, settings, *made, time, is_run, path))
            except (KdhpcError, KeyError, TypeError):
                raise KdhpcError(f"{path} is damaged. Remove it; it only describes a run that was started.") from None
    return sorted(records, key=lambda record: record.time)


def _find_job_file(cwd: Path, job_file: str, named_output: str, output: Path) -> Path:
    """A project folder may have been moved or copied, with its job files and their output."""
    then, output_then = cwd / job_file, cwd / Path(named_output).expanduser()
    if output_then.resolve() != output:
        beside = Path(os.path.normpath(output / os.path.relpath(then, output_then)))
        if beside.exists():
            return beside.resolve()
    return then.resolve()


@dataclass(frozen=True)
class Result:
    """One finished arm's `model`, or its `best` where a job has made that the result."""

    arm: str
    finished: str  # in ISO 8601
    model: Path
    links: list[Path]  # the names under `arms` that lead to it
    steps: int
    settings: dict[str, Any]  # the arm's, but for the defaults, with its data and teacher
    job_file: Path | None
    scores: dict[str, float | None]
    report: Path | None
    damage: str | None


class _Output(Settings):
    output: str


def output_of(job_file: Path, overrides: Sequence[str] = ()) -> Path:
    """It reads no other setting, since checking those imports the user's modules, which may have moved."""
    settings = read_settings(job_file, overrides)
    named = validate(_Output, {key: settings[key] for key in _Output.model_fields if key in settings}, job_file)
    return Path(settings.get(FROZEN, {}).get("cwd", ""), Path(named.output).expanduser()).resolve()


def finished_results(output: Path) -> list[Result]:
    """Newest first. It needs none of the job's inputs."""
    store = output / "store"
    inputs = Inputs(store / "inputs")
    inputs.reads_weights = False
    records: dict[Path, list[Record]] = {}
    for record in reversed(read_records(output)):
        for name in record.uses:
            records.setdefault((store / name).resolve(), []).append(record)
    links: dict[Path, list[Path]] = {}
    for link in sorted(output.glob("arms/*")):
        links.setdefault(link.resolve(), []).append(link)
    results: list[Result] = []
    for arm in _finished_arms(store):
        folder, damage = arm.path.resolve(), Integrity(inputs).arm_fault(arm)
        results += _results_of(arm, records.get(folder, []), links.get(folder, []), damage)
    return sorted(results, key=lambda result: result.finished, reverse=True)


def _results_of(arm: ArmFolder, records: list[Record], links: list[Path], damage: str | None) -> Iterator[Result]:
    """One for each `train.result` that the arm has had. `records` are those that use its folder, newest first."""
    manifest, store, folder = arm.read_manifest(), arm.path.parent, arm.path.resolve()
    # The first run to use it made it. A later one may only have started from it.
    maker = next((record for record in reversed(records) if record.is_run), None)
    inputs = {key: maker.settings[key] for key in ("data", "teacher", "cache") if maker and key in maker.settings}
    uses: dict[str, list[tuple[Record, str]]] = {}  # by result, with the arm's name in each record
    for record in records:
        names = [name for name, stored in record.arms.items() if (store / stored).resolve() == folder]
        if record is maker and not record.arms:  # an earlier kdhpc's
            names = [manifest["arm"]]
        for name in names:
            uses.setdefault("best" if name in record.best else "last", []).append((record, name))
    for which, named in (uses or {"last": []}).items():
        settings = manifest["settings"] | {"train": manifest["settings"]["train"] | {"result": which}}
        report, scores = _scores(store, named)
        yield Result(
            arm=manifest["arm"],
            finished=manifest["made"]["time"],
            model=arm.result(which),
            links=links,
            steps=manifest["best_step" if which == "best" else "steps"],
            settings=_without_defaults(settings) | inputs,
            job_file=maker.job_file if maker else None,
            scores=scores,
            report=report,
            damage=damage,
        )


def _finished_arms(store: Path) -> list[ArmFolder]:
    arms = []
    for folder in sorted(store.glob("arm-*")):
        if STORED.fullmatch(folder.name) and not folder.is_symlink():
            with contextlib.suppress(KdhpcError):
                ArmFolder(folder).read_manifest()
                arms.append(ArmFolder(folder))
    return arms


def _without_defaults(settings: dict[str, Any]) -> dict[str, Any]:
    """A manifest spells out every setting."""

    def differing(values: dict[str, Any], schema: type[Settings]) -> dict[str, Any]:
        defaults = {
            name: to_jsonable_python(field.default, serialize_unknown=True)
            for name, field in schema.model_fields.items()
        }
        return {name: value for name, value in values.items() if value is not None and value != defaults.get(name)}

    loss = {name: {"weight": term["weight"]} | differing(term, LossTerm) for name, term in settings["loss"].items()}
    for name, term in loss.items():
        if term["kind"] == name:
            del term["kind"]
    schemas: dict[str, type[Settings]] = {"student": StudentSettings, "train": TrainSettings, **task_sections()}
    sections = {name: differing(settings[name], schema) for name, schema in schemas.items() if settings.get(name)}
    rest = {name: value for name, value in differing(settings, Arm).items() if name not in ("seeds", "sweep")}
    return rest | {"loss": loss} | sections


def _scores(store: Path, named: list[tuple[Record, str]]) -> tuple[Path | None, dict[str, float | None]]:
    """The first of these runs' reports that scores the arm of that name, and those scores."""
    for record, arm in named:
        for report in (store / name for name in record.uses if name.startswith("report-")):
            with contextlib.suppress(FileNotFoundError, ValueError, LookupError):
                return report / REPORTS[1], read_json(report / REPORTS[0])["arms"][arm]
    return None, {}


def was_started(run: Run) -> bool:
    """Whether a command has started work on any of the job's arms, with these settings."""
    folders = {run.arm(name).path.name for name in run.job.arms}
    in_records = (name for record in read_records(run.output) if record.is_run for name in record.uses)
    return any((run.store / name).exists() for name in folders) or not folders.isdisjoint(in_records)


def elsewhere(run: Run) -> str:
    """If no arm has finished with the job's settings, words that name the results of other settings. Else empty."""
    if any(stage.is_done() or (run.arm(stage.arm).path / MANIFEST).exists() for stage in run.stages() if stage.arm):
        return ""
    manifests = {arm: arm.read_manifest() for arm in _finished_arms(run.store)}
    if not manifests:
        return ""
    newest = sorted(manifests, key=lambda arm: manifests[arm]["made"]["time"], reverse=True)
    lines = [f"  {manifests[arm]['arm']}: {arm.model}" for arm in newest[:MOST_NAMED]]
    if len(newest) > MOST_NAMED:
        lines.append(f"  and {len(newest) - MOST_NAMED:,} more")
    ending = f"`kdhpc results {shlex.quote(run.job_file)}` lists them with their settings."
    return "\n".join(["No arm has finished with these settings and inputs. These have, with others:", *lines, ending])


def notes(run: Run) -> list[str]:
    """What a look at the job's stages would hide."""
    if upgrade.is_pending(run.outputs):
        arms = [(name, old.arm(name)) for name in run.job.arms for old in run.earlier]
        finished = [name for name, arm in arms if (arm.path / MANIFEST).exists()]
        begun = [
            f"{name} to step {max(arm.checkpoints())}"
            for name, arm in arms
            if name not in finished and arm.checkpoints()
        ]
        trained = f", and trained {', '.join(finished + begun)}" if finished or begun else ""
        sentences = (
            f"An earlier kdhpc has worked on this job{trained}. `prepare` runs again, and then the teacher's work and "
            f"every arm whose training tokens are unchanged are kept. `kdhpc prepare {shlex.quote(run.job_file)}` "
            "settles that now, so that nothing is estimated or queued for them."
        )
        return [printable(sentences)]
    lines = [elsewhere(run), *(line for stage in run.stages() for line in stage.warnings())]
    return [printable(line) for line in lines if line]

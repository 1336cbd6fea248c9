"""Which models each evaluation measures, and the key of each one's scores."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kdhpc.evaluations.evaluation import Evaluation, Model
from kdhpc.files import key_of
from kdhpc.pipeline.outputs import Outputs
from kdhpc.plugins import is_built_in
from kdhpc.spec.arm import TEACHER, UNTRAINED, Needs
from kdhpc.spec.sections import ModelSettings


@dataclass(frozen=True)
class Scoring:
    """One model measured by one evaluation."""

    evaluation: Evaluation
    needs: Needs
    model: Model
    destination: Path
    offspring: tuple[Path, ...]  # of an untrained student: the models of the arms that start from it

    @property
    def row(self) -> str:
        return self.model.row

    @property
    def is_ready(self) -> bool:
        setup = self.model.setup
        return all(
            folder.is_dir() for folder in (self.model.folder, setup.teacher_folder, *setup.arms.values()) if folder
        )


def scorings_of(outputs: Outputs) -> list[Scoring]:
    return [scoring for evaluation in outputs.job.evaluations for scoring in _scorings(outputs, evaluation)]


def _identity(outputs: Outputs, model: ModelSettings) -> list[Any]:
    return [outputs.weights_key(model), model.config]


def _scorings(outputs: Outputs, evaluation: Evaluation) -> Iterator[Scoring]:
    job, needs = outputs.job, outputs.job.needs_of(evaluation)
    starts: dict[str, list[tuple[ModelSettings, str]]] = {}  # the arms of each untrained student
    for name, arm in outputs.arms.items():
        if arm.student and not arm.student.arm:
            starts.setdefault(key_of(_identity(outputs, arm.student)), []).append((arm.student, name))
    # Each row's model, and the arm whose settings it is measured with.
    rows: dict[str, tuple[ModelSettings, str]] = {}
    offspring = {}
    for arms in starts.values():
        row = f"{UNTRAINED} ({arms[0][1]})" if rows else UNTRAINED
        rows[row], offspring[row] = arms[0], tuple(outputs.arm_folder(name) / "model" for _, name in arms)
    for name, arm in outputs.arms.items():
        rows[name] = (
            ModelSettings(arm=name, trust_remote_code=bool(arm.student and arm.student.trust_remote_code)),
            name,
        )
    if teacher := needs.teacher or job.teacher:
        rows[TEACHER] = teacher, next(iter(job.arms))
    for row in evaluation.rows(list(rows)):
        settings, name = rows[row]
        setup = outputs.arm_setup(evaluation.arm(job) or name, needs)
        model = Model(row, outputs.folder_of(settings), settings, setup)
        measured_on = [evaluation.key(setup, outputs.needs_key(setup.name, needs))]
        if not is_built_in(reference := evaluation.reference()):
            measured_on += [reference, outputs.inputs.imports(reference), evaluation.keyed()]
        destination = outputs.named("scores", evaluation.name, _model_key(outputs, model, teacher), *measured_on)
        yield Scoring(evaluation, needs, model, destination, offspring.get(row, ()))


def _model_key(outputs: Outputs, model: Model, teacher: ModelSettings | None) -> list[Any]:
    settings, arm = model.settings, outputs.arms.get(model.row, model.setup.arm)
    key = [*_identity(outputs, settings), arm.train.dtype]
    if not outputs.job.corpus_format.next_tokens:
        if not settings.arm and outputs.versions["arm"] > 1:
            key.append(outputs.inputs.side_files(settings))  # it reads the rows with its own tokenizer
    elif (arm.student or model.row == TEACHER) and (
        teacher is None or outputs.sizes_of(settings).vocabulary != outputs.sizes_of(teacher).vocabulary
    ):
        key.append("KL over the ids of both heads")  # sets these apart from scores over the shared ids alone
    return key

"""Which models `evaluate` measures, and how."""

from dataclasses import replace

from kdhpc.files import key_of
from kdhpc.pipeline.outputs import Outputs
from kdhpc.spec.arm import TEACHER, UNTRAINED
from kdhpc.spec.sections import ModelSettings
from kdhpc.training.arm import SCORERS, Scoring


def _identity(outputs: Outputs, model: ModelSettings) -> list[object]:
    return [outputs.weights_key(model), model.config]


def _heads_may_differ(outputs: Outputs, model: ModelSettings, teacher: ModelSettings | None) -> bool:
    return teacher is None or outputs.sizes_of(model).vocabulary != outputs.sizes_of(teacher).vocabulary


def _rows(outputs: Outputs) -> dict[str, tuple[ModelSettings, str]]:
    """The report's rows, each with its model and the arm whose settings it is measured with."""
    firsts: dict[str, str] = {}
    for name, arm in outputs.arms.items():
        if arm.student.arm is None:
            firsts.setdefault(key_of(_identity(outputs, arm.student)), name)
    rows: dict[str, tuple[ModelSettings, str]] = {}
    for name in firsts.values():
        rows[f"{UNTRAINED} ({name})" if rows else UNTRAINED] = outputs.arms[name].student, name
    for name, arm in outputs.arms.items():
        rows[name] = ModelSettings(arm=name, trust_remote_code=arm.student.trust_remote_code), name
    return rows


def scorings_of(outputs: Outputs) -> list[Scoring]:
    job, rows, scorings = outputs.job, _rows(outputs), []
    starts = {name: _identity(outputs, one.student) for name, one in job.arms.items() if one.student.arm is None}

    def add(row: str, kind: str, model: ModelSettings, arm: str, measured_on: object) -> None:
        setup, identity = outputs.arm_setup(arm), _identity(outputs, model)
        made_of = [*identity, outputs.arms[row if row in outputs.arms else arm].train.dtype]
        if kind != "decision" and _heads_may_differ(
            outputs, model, job.teacher if kind == "chat" else setup.arm.teacher
        ):
            made_of.append("KL over the ids of both heads")  # sets these apart from scores over the shared ids alone
        if kind == "decision" and not model.arm and outputs.versions["arm"] > 1:
            made_of.append(outputs.inputs.side_files(model))  # it reads the questions with its own tokenizer
        if kind == "chat":  # on the job's conversations, also for an on-policy arm that has its own
            setup = replace(setup, corpus=outputs.corpus, teacher_folder=None)
        destination = outputs.named("scores", kind, made_of, measured_on)
        kin = [name for name, start in starts.items() if row != TEACHER and start == identity]
        offspring = tuple(outputs.arm_folder(name) / "model" for name in kin)
        folder = outputs.folder_of(model)
        scorings.append(Scoring(row, SCORERS[kind], folder, model, setup, destination, job.evaluate, offspring))

    for row, (model, name) in rows.items():
        arm = outputs.arms[name]
        if job.task == "decision":
            add(row, "decision", model, name, [outputs.lessons_key(False), arm.think and arm.think.eval_passes])
        elif job.teaches or job.cache.path:
            contents = outputs.contents
            add(
                row,
                "chat",
                model,
                name,
                [outputs.lessons_key(True), contents.last_hidden, contents.top_k, contents.min_p],
            )
    if like := job.evaluate.like or next((name for name, arm in job.arms.items() if arm.on_policy), None):
        arm = outputs.arms[like]
        assert arm.on_policy is not None and arm.teacher is not None
        actors = {row: model for row, (model, _) in rows.items()} | {TEACHER: arm.teacher}
        for row in actors if job.evaluate.rollouts is None else job.evaluate.rollouts:
            add(
                row,
                "on_policy",
                actors[row],
                like,
                [outputs.world_key(arm), arm.on_policy.keyed(), job.evaluate.keyed("rollouts", "like")],
            )
    return scorings

"""train: one arm, from its newest checkpoint to its saved students."""

import torch

from kdhpc.files import MANIFEST, write_json
from kdhpc.model.ranks import Ranks
from kdhpc.plugins import load_plugin
from kdhpc.provenance import provenance
from kdhpc.tasks.setup import ArmSetup
from kdhpc.training import students
from kdhpc.training.card import model_card
from kdhpc.training.engine import Engine
from kdhpc.training.layout import FORMAT, FORMAT_VERSION, ArmFolder
from kdhpc.training.loop import Loop


def train(setup: ArmSetup, ranks: Ranks) -> None:
    """The caller holds the arm's lease."""
    arm = ArmFolder(setup.folder)
    if ranks.from_first((arm.path / MANIFEST).exists()):
        return
    torch.manual_seed(setup.arm.train.seed)
    task = load_plugin(setup.task)(setup, ranks)
    engine = Engine(task, setup.arm.train, ranks)
    with torch.no_grad():
        engine(task.verify)
    loop = Loop(engine, arm, [ArmFolder(folder) for folder in setup.earlier])
    loop.run()
    if ranks.is_first:
        _publish(setup, arm, loop)


def _publish(setup: ArmSetup, arm: ArmFolder, loop: Loop) -> None:
    last = loop.schedule.steps
    best = students.best_step([line for line in loop.evaluations if line["step"] in arm.candidates()], last) or last
    facts = {
        "arm": setup.name,
        "origin": setup.origin,
        "settings": setup.arm.model_dump(mode="json"),
        "steps": last,
        "best_step": best,
        "ranks": loop.ranks.size,
        "made": provenance(),
    }
    students.link_student(arm.candidate(best), arm.path / "best", model_card(best, facts))
    students.link_student(arm.candidate(last), arm.model, model_card(last, facts))
    write_json(arm.path / MANIFEST, {"format": FORMAT, "format_version": FORMAT_VERSION, **facts})
    students.prune_candidates(arm, last, loop.evaluations)

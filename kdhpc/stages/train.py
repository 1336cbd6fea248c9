"""train: one arm, from its newest checkpoint to its saved students."""

from dataclasses import replace

import torch

from kdhpc.files import MANIFEST, provenance
from kdhpc.model.mesh import Mesh
from kdhpc.plugins import load_plugin
from kdhpc.training import checkpoints, export
from kdhpc.training.arm import ArmFolder, ArmSetup, model_card
from kdhpc.training.engine import Engine
from kdhpc.training.trainer import Loop, settled


def train(setup: ArmSetup, mesh: Mesh) -> None:
    """The caller holds the arm's lease."""
    arm = ArmFolder(setup.folder)
    is_finished = mesh.from_first((arm.path / MANIFEST).exists())
    if is_finished and not mesh.from_first(mesh.is_first and arm.has_rounded_adapter()):
        return
    chooses_zero = setup.arm.train.zero == "auto"
    setup, earlier = settled(setup, mesh), [ArmFolder(folder) for folder in setup.earlier]
    resumed = mesh.from_first(checkpoints.newest_manifest([arm, *earlier]))
    # An adapter relies on the frozen rows that it was trained with.
    if is_finished or (resumed and not resumed.get("init_end_token")):
        student = setup.arm.student.model_copy(update={"init_end_token": False})
        setup = replace(setup, arm=setup.arm.model_copy(update={"student": student}))
    torch.manual_seed(setup.arm.train.seed)
    task = load_plugin(setup.task)(setup, mesh)
    if is_finished:
        if mesh.is_first:
            export.merge_finished_again(arm, task.student)
        return
    engine = Engine(task, setup.arm.train, mesh)
    with torch.no_grad():
        engine(task.verify)
    loop = Loop(engine, arm, earlier, chooses_zero)
    if resumed and "init_end_token" not in resumed and mesh.is_first:  # a checkpoint of version 0.1.0
        export.merge_candidates_again(arm, task.student)
    mesh.barrier()
    loop.run()
    if mesh.is_first:
        _publish(setup, arm, loop)


def _publish(setup: ArmSetup, arm: ArmFolder, loop: Loop) -> None:
    last = loop.schedule.steps
    best = export.best_step([line for line in loop.evaluations if line["step"] in arm.candidates()], last) or last
    facts = {
        "arm": setup.name,
        "origin": setup.origin,
        "settings": setup.arm.model_dump(mode="json"),
        "steps": last,
        "best_step": best,
        "ranks": loop.mesh.size,
        "made": provenance(),
    }
    template_args = loop.task.student.corpus.manifest.get("template_args") or {}
    for step, folder in ((best, arm.best), (last, arm.model)):
        card = model_card(step, facts, arm.candidate(step), template_args)
        export.link_student(arm.candidate(step), folder, card)
    arm.write_manifest(facts)
    export.prune_candidates(arm, last, loop.evaluations)

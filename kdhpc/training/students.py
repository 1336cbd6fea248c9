"""The students that an arm keeps: candidates for the best while it trains, then `model` and `best`."""

import os
import shutil
from pathlib import Path
from typing import Any

from kdhpc.files import discard, new_folder
from kdhpc.training.engine import WEIGHT, Engine
from kdhpc.training.layout import ArmFolder


def best_step(evaluations: list[dict[str, Any]], until: int) -> int | None:
    """The trained step of lowest held-out loss."""
    trained = [(line["loss"], line["step"]) for line in evaluations if 0 < line["step"] <= until]
    return min(trained)[1] if trained else None


def save_candidate(arm: ArmFolder, step: int, engine: Engine) -> None:
    """Tensors pass through the devices one at a time, and only the first rank's host holds them all."""
    first, dtype = engine.ranks.is_first, engine.task.student.dtype
    weights = {name: tensor.to("cpu", dtype) for name, _, tensor in engine.whole((WEIGHT,)) if first}
    if first:
        with new_folder(arm.candidate(step)) as folder:
            engine.task.save(folder, weights)
    engine.ranks.barrier()


def prune_candidates(arm: ArmFolder, step: int, evaluations: list[dict[str, Any]]) -> None:
    """Keeps the best so far, and the best as of each checkpoint that the arm might go back to."""
    wanted = {best_step(evaluations, until) for until in [step, *arm.checkpoints()]}
    for number, folder in arm.candidates().items():
        if number not in wanted:
            discard(folder)


def link_student(source: Path, destination: Path, card: str | None = None) -> None:
    """A folder of its own, which takes no more space."""
    with new_folder(destination) as folder:
        shutil.copytree(source, folder, copy_function=os.link, dirs_exist_ok=True)
        if card is not None:
            (folder / "README.md").write_text(card, encoding="utf-8")

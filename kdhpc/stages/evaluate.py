"""evaluate: held-out scores for each finished arm and untrained student that has none yet."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from kdhpc.errors import KdhpcError
from kdhpc.files import MANIFEST, discard
from kdhpc.pipeline.scorings import scorings_of
from kdhpc.pipeline.stage import CACHE, CORPUS, REDO, SCORES, Sources, Stage, model_of
from kdhpc.plugins import load_plugin
from kdhpc.progress import Progress, log
from kdhpc.stages.prepare import ensure_corpus
from kdhpc.stopping import Interrupted, stop_requested
from kdhpc.training.arm import ArmFolder, Scoring

if TYPE_CHECKING:
    from kdhpc.model.mesh import Mesh


class Evaluate(Stage):
    kind, launch, summarizes = "evaluate", "rank_per_gpu", True

    def reads(self) -> list[str]:
        return [CACHE if self.job.teaches else CORPUS]

    def reads_if_made(self) -> list[str]:
        return [model_of(name) for name in self.job.arms_in_order()]

    def makes(self) -> list[str]:
        return [SCORES]

    def sources_left(self) -> Sources:
        models, tools = [], []
        for scoring in scorings_of(self.outputs):
            if self.integrity.scores_fault(scoring):
                models.append(scoring.model)
                if scoring.setup.teacher_folder and scoring.setup.arm.teacher:
                    models.append(scoring.setup.arm.teacher)
                    tools += scoring.setup.arm.plugins
        return Sources(models=models, tools=list(dict.fromkeys(tools)))

    def folders(self) -> list[Path]:
        return [scoring.destination for scoring in scorings_of(self.outputs)]

    def is_done(self) -> bool:
        self.find_earlier_work()
        if any(map(self.integrity.scores_fault, scorings_of(self.outputs))):
            return False
        return all(self.graph[name].is_done() for name in self.after)

    def progress(self, task: int = 0, tasks: int = 1) -> int:
        return sum(folder.exists() for folder in self.folders())

    def get_ready(self) -> None:
        ensure_corpus(self)
        super().get_ready()

    def run(self, mesh: "Mesh", task: int, tasks: int) -> None:
        scorings, faults = mesh.from_first(self._fit_to_score() if mesh.is_first else ([], []))
        evaluate(scorings, mesh)
        if faults and mesh.is_first:
            raise KdhpcError(f"{' '.join(faults)} {REDO}")

    def _fit_to_score(self) -> tuple[list[Scoring], list[str]]:
        """The scorings but those of unfinished or damaged arms, and that damage. Damaged scores are cleared away."""
        scorings, faults = [], {}
        for scoring in scorings_of(self.outputs):
            outdated = self.integrity.scores_fault(scoring)
            if name := scoring.model.arm:
                arm = ArmFolder(self.outputs.arm_folder(name))
                if not (arm.path / MANIFEST).exists():
                    continue
                if fault := self.integrity.arm_fault(arm, afresh=bool(outdated)):
                    faults[name] = fault
                    continue
            if outdated and os.path.lexists(scoring.destination):
                log(f"{outdated} '{scoring.row}' is scored again.")
                discard(scoring.destination)
            scorings.append(scoring)
        return scorings, list(faults.values())


def evaluate(scorings: Sequence[Scoring], mesh: "Mesh") -> None:
    import torch

    from kdhpc.model.mesh import watched
    from kdhpc.training.trainer import with_types

    distinct = {scoring.destination: scoring for scoring in scorings}.values()
    # A student whose arms all failed, while others finished, may be why; it must not cost the others their scores.
    trained = [any(map(Path.is_dir, scoring.offspring)) for scoring in distinct]
    sound = [s for s, proven in zip(distinct, trained, strict=True) if proven or not (s.offspring and any(trained))]
    missing = mesh.from_first([s for s in sound if s.is_ready and not s.destination.exists()])
    progress = Progress(len(missing), "models") if mesh.is_first else None
    for scoring in missing:
        if mesh.any(stop_requested()):
            raise Interrupted(f"stopped before {scoring.row}")
        with torch.no_grad(), watched("evaluating"):
            scores = load_plugin(scoring.scorer)(replace(scoring, setup=with_types(scoring.setup, mesh)), mesh)
        if progress:
            weights = ArmFolder(scoring.model_folder.parent).weights_key() if scoring.model.arm else None
            scores.write(scoring.destination, weights)
            progress.advance(1, scoring.row)

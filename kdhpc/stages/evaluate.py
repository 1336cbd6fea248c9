"""The `evaluate` stage: each evaluation measures each finished arm and untrained student that has no scores yet.

A failure costs only that one evaluation of that one model. The stage goes on with the others, and fails at its end.
"""

import os
import traceback
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kdhpc.errors import KdhpcError
from kdhpc.evaluations.evaluation import NOT_ACCEPTED, Scores
from kdhpc.files import MANIFEST, discard
from kdhpc.pipeline.outputs import Scoring
from kdhpc.pipeline.stage import CACHE, CORPUS, REDO, SCORES, Sources, Stage, model_of
from kdhpc.progress import Progress, log, log_error
from kdhpc.stages.prepare import ensure_corpus
from kdhpc.stopping import Interrupted, stop_requested
from kdhpc.training.arm import ArmFolder

if TYPE_CHECKING:
    from kdhpc.model.mesh import Mesh
    from kdhpc.training.estimate import CorpusSize, Estimate, Machine


class Evaluate(Stage):
    kind, launch, summarizes = "evaluate", "rank_per_gpu", True

    def reads(self) -> list[str]:
        return [CACHE if self.job.teaches else CORPUS]

    def reads_if_made(self) -> list[str]:
        return [model_of(name) for name in self.job.arms_in_order()]

    def makes(self) -> list[str]:
        return [SCORES]

    def sources(self) -> Sources:
        return Sources.of(self.job, self.job.evaluation_needs)

    def sources_left(self) -> Sources:
        left = [scoring for scoring in self.outputs.scorings if self.integrity.scores_fault(scoring)]
        needed = Sources.of(self.job, {type(scoring.evaluation): scoring.needs for scoring in left}.values())
        models = [*needed.models, *(scoring.model.settings for scoring in left)]
        return Sources(models=models, files=needed.files, plugins=needed.plugins, tools=needed.tools)

    def folders(self) -> list[Path]:
        return [scoring.destination for scoring in self.outputs.scorings]

    def is_done(self) -> bool:
        self.find_earlier_work()
        if any(map(self.integrity.scores_fault, self.outputs.scorings)):
            return False
        return all(self.graph[name].is_done() for name in self.after)

    def progress(self, task: int = 0, tasks: int = 1) -> int:
        return sum(folder.exists() for folder in self.folders())

    def estimate(self, corpora: dict[Path, "CorpusSize"], machine: "Machine") -> "Estimate | None":
        """It scores one model at a time. Results of arms without a student are left out."""
        from kdhpc.training.estimate import Workload

        found, sizes_of = [], self.outputs.sizes_of
        for scoring in self.outputs.scorings:
            model, setup, needs = scoring.model.settings, scoring.model.setup, scoring.needs
            if not scoring.destination.exists() and (not model.arm or self.job.arms[model.arm].student):
                arm = setup.arm.model_copy(update={"teacher": needs.teacher})
                teacher = sizes_of(needs.teacher) if needs.teacher else None
                work = Workload(arm, corpora[setup.corpus], sizes_of(model), teacher, needs.new_tokens)
                found.append(scoring.evaluation.estimate(work, machine))
        largest = max(found, key=lambda one: one.peak_bytes, default=None)
        return largest and replace(largest, seconds=sum(one.seconds for one in found))

    def get_ready(self) -> None:
        ensure_corpus(self)
        super().get_ready()

    def run(self, mesh: "Mesh", task: int, tasks: int) -> None:
        scorings = {scoring.destination: scoring for scoring in self.outputs.scorings}
        missing, damage = mesh.from_first(self._missing(list(scorings.values())) if mesh.is_first else ([], []))
        progress, failures = Progress(len(missing), "models") if mesh.is_first else None, []
        for scoring in map(scorings.__getitem__, missing):
            if mesh.any(stop_requested()):
                raise Interrupted(f"stopped before {scoring.row}")
            try:
                scores = _measure(scoring, mesh)
            except _Failed as failure:
                failures.append(f"{type(scoring.evaluation).__name__} failed on '{scoring.row}': {failure}")
            else:
                if mesh.is_first:
                    model = scoring.model
                    weights = ArmFolder(model.folder.parent).weights_key() if model.settings.arm else None
                    scores.write(scoring.destination, weights)
            if progress:
                progress.advance(1, scoring.row)
        if (damage or failures) and mesh.is_first:
            raise KdhpcError("\n".join([*damage, *failures, f"All other scores are kept. {REDO}"]))

    def _missing(self, scorings: list[Scoring]) -> tuple[list[Path], list[str]]:
        """The scores that can be made now, and the damage to arms that keeps others from it."""
        # A student whose arms all failed, while others finished, may be why, and could end the stage in the same way.
        any_trained = any(folder.is_dir() for scoring in scorings for folder in scoring.offspring)
        missing, damage = [], {}
        for scoring in scorings:
            outdated = self.integrity.scores_fault(scoring)
            if name := scoring.model.settings.arm:
                arm = ArmFolder(self.outputs.arm_folder(name))
                if not (arm.path / MANIFEST).exists():
                    continue
                if fault := self.integrity.arm_fault(arm, afresh=bool(outdated)):
                    damage[name] = fault
                    continue
            if outdated and os.path.lexists(scoring.destination):
                log(f"{outdated} '{scoring.row}' is scored again.")
                discard(scoring.destination)
            is_suspect = any_trained and scoring.offspring and not any(map(Path.is_dir, scoring.offspring))
            if outdated and scoring.is_ready and not is_suspect:
                missing.append(scoring.destination)
        return missing, list(damage.values())


class _Failed(BaseException):
    """An evaluation raised on some rank. Every rank knows it, and no `except Exception` on the way may hide it."""


def _measure(scoring: Scoring, mesh: "Mesh") -> Scores:
    """A rank that raises tells the others at their next exchange, so that all go on to the next scoring together."""
    import torch

    from kdhpc.model.memory import release_memory
    from kdhpc.model.mesh import Mesh, watched
    from kdhpc.training.trainer import with_types

    class Guarded(Mesh):
        def gather(self, value: Any) -> list[Any]:
            return _values_or_failure(mesh.gather((value, None)))

    evaluation, model = scoring.evaluation, replace(scoring.model, setup=with_types(scoring.model.setup, mesh))
    release_memory()  # the model before this one
    scores, error = Scores(), None
    with torch.no_grad(), watched("evaluating"):
        try:
            if evaluation.accepts(model):
                scores = evaluation.run(model, Guarded(**vars(mesh)))
                if mesh.is_first:
                    scores.require_lined_up(evaluation.metrics)
            else:
                scores.extras[NOT_ACCEPTED] = True
        except Interrupted:
            raise
        except Exception as raised:
            log_error(traceback.format_exc())
            error = str(raised) if isinstance(raised, KdhpcError) else f"{type(raised).__name__}: {raised}"
        _values_or_failure(mesh.gather((None, error)))
    return scores


def _values_or_failure(pairs: list[tuple[Any, str | None]]) -> list[Any]:
    if errors := [error for _, error in pairs if error is not None]:
        raise _Failed(errors[0])
    return [value for value, _ in pairs]

"""evaluate: held-out scores for each finished arm and untrained student that has none yet."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from kdhpc.model.mesh import Mesh, watched
from kdhpc.plugins import load_plugin
from kdhpc.progress import Progress
from kdhpc.stopping import Interrupted, stop_requested
from kdhpc.training.arm import ArmFolder, Scoring
from kdhpc.training.trainer import with_types


def evaluate(scorings: Sequence[Scoring], mesh: Mesh) -> None:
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

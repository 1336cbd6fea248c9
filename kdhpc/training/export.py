"""Checks a saved student: loaded afresh, it must give the logits of the model that is being trained.

The students that an arm keeps: candidates for the best while it trains, then `model` and `best`.
"""

import os
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from kdhpc.errors import KdhpcError
from kdhpc.files import discard, new_folder
from kdhpc.model.config import SIDE_FILES, saved_dtype
from kdhpc.model.loading import load_model
from kdhpc.model.mesh import Mesh
from kdhpc.model.saving import follow_umask
from kdhpc.model.structure import decoder_layers, text_config
from kdhpc.patches.transformers import using_attention
from kdhpc.spec.sections import ModelSettings
from kdhpc.training import checkpoints
from kdhpc.training.arm import ADAPTER, CARD, ArmFolder, facts_of, is_written_by_kdhpc, model_card
from kdhpc.training.engine import WEIGHT, Engine
from kdhpc.training.student import Student

LENGTH = 64  # tokens


class ExportCheck:
    """All ranks build it together, inside the engine's forward pass."""

    @torch.no_grad()
    def __init__(self, student: Student) -> None:
        self._student, self._device = student, student.packed.mesh.device
        network, self._tokens = student.network, _sample(student).to(self._device)
        was_training = network.training
        self._expected = _logits(network.eval(), self._tokens)
        # Rounding is all that may differ. Jittering the embeddings by as much shows how far the model amplifies it.
        eps = torch.finfo(student.dtype).eps
        with network.get_input_embeddings().register_forward_hook(lambda _, __, states: _jittered(states, eps)):
            self._tolerance = 6 * _error(_logits(network, self._tokens), self._expected) + 4 * eps + 1e-3
        network.train(was_training)

    @torch.no_grad()
    def fault(self, folder: Path) -> str | None:
        """On one rank alone. The model in training still fills most of its device."""
        settings = ModelSettings(model=str(folder), trust_remote_code=self._student.settings.trust_remote_code)
        saved = load_model(folder, settings, getattr(torch, saved_dtype(folder)), Mesh(), partitioned=False)
        _visit_device(saved, self._device)
        error = _error(_logits(saved, self._tokens), self._expected)
        if error <= self._tolerance:
            return None
        return f"its logits differ from the trained model's by {error:.1e}, and rounding explains {self._tolerance:.1e}"


def _sample(student: Student) -> Tensor:
    """[1, tokens] from the corpus's first rows. On random tokens a model amplifies rounding far more."""
    length, corpus = min(LENGTH, student.sizes.context or LENGTH), student.corpus
    starts = [corpus.first_path(row)[:length] for row in range(min(len(corpus), length))]
    tokens = torch.from_numpy(np.resize(np.concatenate(starts), (1, length))).long()
    return tokens % student.sizes.vocabulary  # a decision's student may have fewer ids than the corpus


def _visit_device(model: Any, device: torch.device) -> None:
    """Moves the model there, but for its decoder layers, each of which comes only for its turn."""

    def fetch(layer: nn.Module, _: Any) -> None:
        layer.to(device)

    def put_back(layer: nn.Module, *_: Any) -> None:
        layer.cpu()

    layers = decoder_layers(model)
    waiting = list(layers)
    del layers[:]
    model.to(device)
    layers.extend(waiting)
    for layer in layers:
        layer.register_forward_pre_hook(fetch)
        layer.register_forward_hook(put_back)


def _logits(model: Any, tokens: Tensor) -> Tensor:
    """[tokens, vocabulary] on the host, less each row's mean, which changes no probability."""
    with using_attention(text_config(model), "eager"):
        logits = model(input_ids=tokens, use_cache=False).logits[0].float().cpu()
    logits = logits.nan_to_num(0, 0, 0)  # an overflow of float16 is not the export's fault
    return logits - logits.mean(1, keepdim=True)


def _jittered(states: Tensor, eps: float) -> Tensor:
    noise = torch.randn(states.shape, generator=torch.Generator().manual_seed(0)).to(states.device)
    return (states * (1 + noise * eps)).to(states.dtype)


def _error(actual: Tensor, expected: Tensor) -> float:
    """Relative, and not the worst row's: rounding can send a token to another expert."""
    return ((actual - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-9)).median().item()


def best_step(evaluations: list[dict[str, Any]], until: int) -> int | None:
    """The trained step of lowest held-out loss."""
    trained = [(line["loss"], line["step"]) for line in evaluations if 0 < line["step"] <= until]
    return min(trained)[1] if trained else None


def save_candidate(arm: ArmFolder, step: int, engine: Engine) -> None:
    """Tensors pass through the devices one at a time, and only the first rank's host holds them all."""
    mesh, error = engine.mesh, ""
    check = engine(ExportCheck, engine.task.student) if engine.task.student else None
    weights = {
        name: tensor.to("cpu", engine.parameters[name].dtype)
        for name, _, tensor in engine.whole((WEIGHT,))
        if mesh.is_first
    }
    if mesh.is_first:
        try:
            with new_folder(arm.candidate(step)) as folder:
                engine.task.save(folder, weights)
                weights.clear()
                follow_umask(folder)
                if check and (fault := check.fault(folder)):
                    raise KdhpcError(f"Loaded afresh, {fault}. Did the files of the model that it began as change?")
        except (KdhpcError, OSError, SafetensorError) as failure:
            error = str(failure)
    if error := mesh.from_first(error):
        if mesh.from_first(step not in arm.checkpoints()):
            checkpoints.save(arm, step, engine)
        raise KdhpcError(
            f"Cannot save the student of step {step} in {arm.path}, though its checkpoint is whole, and the same "
            f"command goes on from there. {error}"
        )


def merge_candidates_again(arm: ArmFolder, student: Student) -> None:
    """Those of version 0.1.0, whose merge rounded the update away. Their adapters are whole."""
    for old in arm.candidates().values():
        if (old / ADAPTER).is_dir():
            with new_folder(old) as folder:
                _merge_again(old, folder, student)
                discard(old)


def merge_finished_again(arm: ArmFolder, student: Student) -> None:
    """The same for a finished arm whose checkpoints are gone. Until its manifest is replaced, this can be repeated."""
    facts, template_args = facts_of(arm.read_manifest()), student.corpus.manifest.get("template_args") or {}
    for step, old in ((facts["best_step"], arm.best), (facts["steps"], arm.model)):
        with new_folder(old) as folder:
            if old == arm.model and step == facts["best_step"]:
                shutil.copytree(arm.best, folder, copy_function=os.link, dirs_exist_ok=True)
                (folder / CARD).unlink()
            else:
                _merge_again(old, folder, student)
            (folder / CARD).write_text(model_card(step, facts, folder, template_args), encoding="utf-8")
            arm.put_aside(old)
    arm.write_manifest(facts)


def _merge_again(old: Path, folder: Path, student: Student) -> None:
    def left_out(parent: str, names: list[str]) -> set[str]:
        foreign = {name for name in names if name != ADAPTER and not is_written_by_kdhpc(Path(name))}
        return foreign | shutil.ignore_patterns("model*.safetensors*", *SIDE_FILES)(parent, names)

    shutil.copytree(old, folder, ignore=left_out, dirs_exist_ok=True)
    student.save_merged(folder)
    follow_umask(folder)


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
            (folder / CARD).write_text(card, encoding="utf-8")

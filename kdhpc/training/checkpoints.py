"""What an arm saves while it trains: checkpoints, and the candidates for its best model.

A checkpoint holds whole float32 tensors in safetensors files, so that any number of ranks at any ZeRO stage can go on
from it. The tensors are gathered one at a time and dealt out among the ranks, which write in parallel. A candidate is
the task's saved model at a step whose held-out loss was the lowest so far.
"""

import shutil
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from kdhpc.errors import KdhpcError
from kdhpc.files import (
    MANIFEST,
    checksum_holds,
    discard,
    file_digest,
    flush,
    new_folder,
    provenance,
    publish_folder,
    read_json,
    read_manifest,
    temporary_beside,
    with_checksum,
    write_json,
)
from kdhpc.model.mesh import Mesh
from kdhpc.model.saving import follow_umask
from kdhpc.progress import log
from kdhpc.training.arm import LOGS, ArmFolder
from kdhpc.training.engine import WEIGHT, Engine

FORMAT, FORMAT_VERSION = "kdhpc checkpoint", 1
BUFFER = "buffer"  # a kind of tensor, beside weights and Adam's moments
FILE_BYTES = 2 << 30  # about the most that a rank holds on the host while saving


def save(arm: ArmFolder, step: int, engine: Engine) -> None:
    """Each rank writes a share of the tensors. The folder appears when all have, and older ones go after that."""
    mesh, student = engine.mesh, engine.task.student
    temporary = mesh.from_first(temporary_beside(arm.checkpoint(step)))
    files, loads = _Files(temporary, mesh.rank), [0] * mesh.size
    written = 0
    for name, kind, tensor in engine.whole():
        writer = loads.index(min(loads))
        loads[writer] += tensor.nbytes
        if writer == mesh.rank:
            files.add(f"{kind}/{name}", tensor)
        if min(loads) - written >= FILE_BYTES:  # on all ranks at once, or each would wait for every other's disk
            files.write()
            written = min(loads)
    if mesh.is_first:
        for name, buffer in engine.buffers().items():
            files.add(f"{BUFFER}/{name}", buffer.detach().contiguous())
    files.write()
    results = mesh.gather((files.digests, files.error))
    error = next((error for _, error in results if error), "")
    if mesh.is_first:
        try:
            if not error:
                digests = {name: digest for written, _ in results for name, digest in written.items()}
                initialised = student is not None and student.settings.init_end_token
                facts = {"counters": engine.counters(), "init_end_token": initialised, "files": digests}
                _finish(arm, step, temporary, facts)
                for old in list(arm.checkpoints().values())[: -engine.settings.keep_checkpoints]:
                    discard(old)
        except OSError as failure:
            error = str(failure)
        shutil.rmtree(temporary, ignore_errors=True)
    if error := mesh.from_first(error):
        raise KdhpcError(
            f"Cannot write the checkpoint of step {step} in {arm.path}: {error}. "
            "The earlier ones are whole: make room, and run the same command again."
        )


class _Files:
    """One rank's files of a checkpoint. A failure is kept for later, as the rank must stay in the gathers."""

    def __init__(self, folder: Path, rank: int) -> None:
        self.folder, self.rank = folder, rank
        self.digests: dict[str, str] = {}
        self.error = ""
        self._tensors: dict[str, torch.Tensor] = {}

    def add(self, name: str, tensor: torch.Tensor) -> None:
        self._tensors[name] = tensor.cpu()

    def write(self) -> None:
        tensors, self._tensors = self._tensors, {}
        if tensors and not self.error:
            path = self.folder / f"state-{self.rank}-{len(self.digests)}.safetensors"
            try:
                self.folder.mkdir(parents=True, exist_ok=True)
                save_file(tensors, path)
                flush(path)
                self.digests[path.name] = file_digest(path)
            except (OSError, SafetensorError) as error:
                self.error = str(error)


def _finish(arm: ArmFolder, step: int, temporary: Path, facts: dict[str, Any]) -> None:
    for name in LOGS:
        facts["files"][name] = file_digest(Path(shutil.copyfile(arm.path / name, temporary / name)))
    facts = {"format": FORMAT, "format_version": FORMAT_VERSION, "step": step, **facts, "made": provenance()}
    follow_umask(temporary)
    write_json(temporary / MANIFEST, with_checksum(facts))
    publish_folder(temporary, arm.checkpoint(step))


def newest_sound(arms: Sequence[ArmFolder], mesh: Mesh) -> tuple[int, ArmFolder] | None:
    """The step and owner of the newest checkpoint whose checksums hold. Damaged ones are set aside."""
    found = mesh.from_first([(step, arm) for arm in arms for step in arm.checkpoints()])
    for step, arm in sorted(found, key=lambda pair: -pair[0]):
        folder = arm.checkpoint(step)
        damage = mesh.first_fault(_damage(folder, mesh))
        if not damage:
            return step, arm
        if mesh.is_first:
            log(f"The checkpoint of step {step} is damaged ({damage}); going back to the one before it.")
            discard(aside := folder.with_name(f"damaged-{folder.name}"))
            folder.rename(aside)
    return None


def _damage(folder: Path, mesh: Mesh) -> str:
    """What this rank finds wrong in its share of the files."""
    try:
        manifest = read_json(folder / MANIFEST)
        if not checksum_holds(manifest):
            return f"{MANIFEST} has changed"
        for name, digest in list(manifest["files"].items())[mesh.rank :: mesh.size]:
            if file_digest(folder / name) != digest:
                return f"{name} has changed"
    except (FileNotFoundError, ValueError, KeyError) as error:  # not other OSErrors, which may pass
        return str(error)
    return ""


def newest_manifest(arms: Sequence[ArmFolder]) -> dict[str, Any] | None:
    """Of their checkpoints, and not yet verified: it says how to build the student that `restore` fills."""
    found = sorted(((step, folder) for arm in arms for step, folder in arm.checkpoints().items()), reverse=True)
    for _, folder in found:
        with suppress(FileNotFoundError, ValueError):  # damaged, which `newest_sound` reports
            return read_json(folder / MANIFEST)
    return None


def restore(folder: Path, engine: Engine) -> None:
    manifest = read_manifest(folder, FORMAT, FORMAT_VERSION)
    with ExitStack() as stack:
        opened = [stack.enter_context(safe_open(folder / n, "pt")) for n in manifest["files"] if n not in LOGS]
        holder = {key: file for file in opened for key in file.keys()}  # noqa: SIM118 (not a dict)
        # An adapter may have gained parts, such as those of experts. They go on from their start, which adds nothing.
        new = [name for name in engine.parameters if ".lora_" in name and f"{WEIGHT}/{name}" not in holder]
        starts = {name: tensor.cpu() for name, _, tensor in engine.whole((WEIGHT,)) if name in new} if new else {}

        def read(name: str, kind: str) -> torch.Tensor:
            if name in starts:
                return starts[name] if kind == WEIGHT else torch.zeros_like(starts[name])
            return holder[f"{kind}/{name}"].get_tensor(f"{kind}/{name}")

        engine.restore(read, manifest["counters"])
        for name, buffer in engine.buffers().items():
            if f"{BUFFER}/{name}" in holder:
                buffer.copy_(read(name, BUFFER))


def best_step(evaluations: list[dict[str, Any]], until: int) -> int | None:
    """The trained step of lowest held-out loss."""
    trained = [(line["loss"], line["step"]) for line in evaluations if 0 < line["step"] <= until]
    return min(trained)[1] if trained else None


def save_candidate(arm: ArmFolder, step: int, engine: Engine) -> None:
    """Tensors pass through the devices one at a time, and only the first rank's host holds them all."""
    mesh, student, error = engine.mesh, engine.task.student, ""
    check = engine(student.export_check) if student else None
    weights = {
        name: tensor.to("cpu", engine.parameters[name].dtype)
        for name, _, tensor in engine.whole((WEIGHT,))
        if mesh.is_first
    }
    if mesh.is_first:
        weights |= {name: buffer.cpu().contiguous() for name, buffer in engine.buffers().items()}
        try:
            with new_folder(arm.candidate(step)) as folder:
                engine.task.save(folder, weights)
                weights.clear()
                follow_umask(folder)
                # A task may have a student, and save something else.
                if student and check and student.saved_in == folder and (fault := check.fault(folder)):
                    raise KdhpcError(f"Loaded afresh, {fault}. Did the files of the model that it began as change?")
        except (KdhpcError, OSError, SafetensorError) as failure:
            error = str(failure)
    if error := mesh.from_first(error):
        if mesh.from_first(step not in arm.checkpoints()):
            save(arm, step, engine)
        raise KdhpcError(
            f"Cannot save the student of step {step} in {arm.path}, though its checkpoint is whole, and the same "
            f"command goes on from there. {error}"
        )


def prune_candidates(arm: ArmFolder, step: int, evaluations: list[dict[str, Any]]) -> None:
    """Keeps the best so far, and the best as of each checkpoint that the arm might go back to."""
    wanted = {best_step(evaluations, until) for until in [step, *arm.checkpoints()]}
    for number, folder in arm.candidates().items():
        if number not in wanted:
            discard(folder)

"""The live teacher, and episodes with its last hidden states as packs."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from kdhpc.data.packing import Pack, Tree
from kdhpc.errors import KdhpcError
from kdhpc.model.memory import RestartNeeded, release_memory
from kdhpc.model.mesh import Mesh
from kdhpc.model.packed import PackedModel
from kdhpc.model.teacher import Teacher, load_teacher
from kdhpc.spec.sections import TeacherSettings
from kdhpc.training.budget import MemoryShares
from kdhpc.training.losses import Targets


@dataclass(frozen=True)
class Taught:
    tree: Tree
    states: torch.Tensor  # the teacher's, [targets, hidden], on the host

    def __len__(self) -> int:
        return len(self.tree)


def teacher_within(
    shares: MemoryShares, folder: Path, settings: TeacherSettings, mesh: Mesh, notes: Path | None = None
) -> Teacher:
    placed = {"sharding": shares.teacher.sharding, "pack_tokens": shares.teacher.pack_tokens}
    return load_teacher(folder, settings.model_copy(update=placed), mesh, notes=notes)


def teach(teacher: Teacher, trees: Sequence[Tree], mesh: Mesh) -> list[Taught]:
    """All ranks call it together, each with its own trees or with none."""
    groups = teacher.packed.split(trees, teacher.learnt_tokens or teacher.pack_tokens) if trees else []
    if teacher.fp8_is_unchecked:
        teacher.fp8_kl([trees[index] for index in groups[-1][:4]] if groups else [])
    states: dict[int, torch.Tensor] = {}
    while mesh.any(bool(groups)) if teacher.lockstep else groups:
        group = groups.pop() if groups else []
        pack = teacher.packed.pack([trees[index] for index in group])
        if (last := _last_states(teacher, pack)) is not None:
            states |= dict(zip(group, last.split(pack.target_counts), strict=True)) if group else {}
        elif len(group) > 1:
            groups += [group[: len(group) // 2], group[len(group) // 2 :]]
            release_memory()
        else:
            raise KdhpcError(
                f"The teacher ran out of memory on a single episode of {len(pack):,} tokens. "
                "Use more GPUs with teacher.sharding: zero3, or lower data.max_tokens."
            )
    return [Taught(tree, states[index]) for index, tree in enumerate(trees)]


def _last_states(teacher: Teacher, pack: Pack) -> torch.Tensor | None:
    try:
        return teacher.run(lambda packed: packed(pack).last).cpu()
    except torch.OutOfMemoryError:
        return None
    except RestartNeeded as failure:
        raise teacher.restart(pack, failure) from None


def pack_of(taught: Sequence[Taught], student: PackedModel) -> tuple[Pack, Targets]:
    """Still on the host."""
    pack = student.pack([one.tree for one in taught])
    states = torch.cat([one.states for one in taught]) if taught else None
    return pack, Targets(torch.from_numpy(pack.labels).long(), last_hidden=states)

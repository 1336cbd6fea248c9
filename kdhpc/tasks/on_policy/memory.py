"""How a rank's memory is shared by the student, its teacher and its roll-outs. Importable without torch, for `plan`."""

from dataclasses import dataclass, replace

from kdhpc.model.sizes import ModelSizes, Placement, place_teacher
from kdhpc.spec.arm import Arm
from kdhpc.spec.sections import TeacherSettings
from kdhpc.training.budget import USABLE_SHARE, state_bytes

WORKING_SHARE = 0.1  # of the memory: the teacher is sharded before it leaves the student less to work in
LEAST_SHARE = 0.03


@dataclass(frozen=True)
class MemoryShares:
    """Bytes on one rank. They follow from sizes alone, so that a resumed run batches as the first did."""

    teacher: Placement
    student_bytes: int
    room: int  # for the roll-out, the teacher's pass and the student's pass, which take turns
    fits: bool

    @property
    def teacher_sharding(self) -> str:
        return self.teacher.sharding

    @property
    def teacher_bytes(self) -> int:
        return self.teacher.weight_bytes


def share_memory(
    arm: Arm, student: ModelSizes, teacher: ModelSizes, trained: int, ranks: int, memory: int, gpu: bool = True
) -> MemoryShares:
    """`trained` counts the student's trained parameters, and `memory` is a rank's whole."""
    assert arm.teacher is not None
    return share_with_teacher(arm.teacher, teacher, state_bytes(student, arm.train, trained, ranks), ranks, memory, gpu)


def share_with_teacher(
    settings: TeacherSettings, sizes: ModelSizes, student_bytes: int, ranks: int, memory: int, gpu: bool
) -> MemoryShares:
    # Each rank has episodes of its own, which rules out tensor parallelism. So does a head count of one.
    settings = settings.model_copy(update={"sharding": "zero3"}) if settings.sharding == "tensor" else settings
    left = int(memory * (1 - WORKING_SHARE)) - student_bytes
    placement = place_teacher(replace(sizes, key_value_heads=1), settings, left, ranks, gpu=gpu)
    room = int(memory * USABLE_SHARE) - student_bytes - placement.weight_bytes
    # These are estimates, so a run that seems not to fit is still tried, with smaller batches if memory runs out.
    return MemoryShares(placement, student_bytes, max(room, int(memory * LEAST_SHARE)), placement.fits and room > 0)

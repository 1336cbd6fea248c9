"""Estimates a rank's memory, and chooses from that the ZeRO stage and the size of a micro-batch.

The student's weights, gradients and optimizer state take a fixed amount, and the rest is divided by what a token's
activations take. Everything follows from sizes and not from free memory, so a resumed run packs as the first did.
`plan` uses the same arithmetic, so this module loads no torch.
"""

from dataclasses import dataclass, replace

from kdhpc.model.sizes import ModelSizes, Placement, chunk_rows, place_teacher, value_bytes
from kdhpc.spec.arm import Arm
from kdhpc.spec.sections import TeacherSettings, TrainSettings

USABLE_SHARE = 0.85  # the rest is for the CUDA context, NCCL's buffers, a pack's padding and fragmentation
LARGEST_PACK, SMALLEST_PACK = 65536, 512  # larger ones are no faster
EVALUATION_PACK = 32768
DEFAULT_PACK = 16384  # for a task that has no student
SHRINK = 0.7
LEAST_ROOM = 16384  # tokens; a ZeRO stage that leaves room for fewer does not count as fitting
BUCKET_VALUES = 100_000_000  # gradients reduced at a time
WORKING_SHARE = 0.1  # of the memory: a live teacher is sharded before it leaves the student less to work in
LEAST_SHARE = 0.03


@dataclass(frozen=True)
class Budget:
    tokens: int  # in one pack; a longer conversation goes alone
    checkpoint_above: int | None  # packs with more tokens recompute their activations

    def checkpoints(self, tokens: int) -> bool:
        return self.checkpoint_above is not None and tokens > self.checkpoint_above

    def below(self, tokens: int, checkpointed: bool) -> "Budget":
        """The budget after a pack of this size did not fit."""
        smaller = int(tokens * SHRINK)
        above = self.checkpoint_above
        return Budget(min(self.tokens, smaller), above if checkpointed or above is None else min(above, smaller))

    def within(self, other: "Budget") -> "Budget":
        limits = [above for above in (self.checkpoint_above, other.checkpoint_above) if above is not None]
        return Budget(min(self.tokens, other.tokens), min(limits, default=None))

    def __str__(self) -> str:
        above = self.checkpoint_above
        if above is None:
            return f"packs of {self.tokens:,} tokens"
        return f"packs of {self.tokens:,} tokens, checkpointing" + (f" above {above:,}" if above else "")


def trained_parameters(sizes: ModelSizes, arm: Arm) -> int:
    """An adapter is taken to be on a layer's seven matrices, each with the hidden size on one side."""
    if arm.student and (lora := arm.student.lora):
        if sizes.experts:  # each has its own, on two fused matrices
            in_layers = sizes.layer_parameters * sizes.layers
            return lora.rank * (in_layers // sizes.hidden + (4 + 3 * sizes.experts) * sizes.hidden * sizes.layers)
        return lora.rank * (sizes.flops_per_token // 2 // sizes.hidden + 7 * sizes.hidden * sizes.layers)
    return sizes.parameters


def state_bytes(sizes: ModelSizes, settings: TrainSettings, trained: int, ranks: int) -> int:
    """What one rank holds during a backward pass, activations aside. `trained` counts parameters."""
    value, head = value_bytes(settings.dtype), sizes.vocabulary * sizes.hidden
    weights = sizes.parameters * value
    if settings.zero == 3:
        weights = weights // ranks + (head + 3 * sizes.layer_parameters) * value
    if settings.zero == 1:
        gradients = trained * (6 if settings.dtype == "bfloat16" else 4)  # its optimizer keeps the 16-bit ones too
    else:
        # Stage 2 adds up 16-bit gradients on the device, in float32, also where it offloads the optimizer.
        on_host = settings.offload and (settings.zero == 3 or settings.dtype == "float32")
        gradients = (0 if on_host else trained * 4 // ranks) + 2 * min(trained, BUCKET_VALUES) * value
    optimizer = 0 if settings.offload else trained * 12 // ranks
    logits = chunk_rows(sizes.vocabulary, gpu=True) * sizes.vocabulary
    loss = head * (4 + 2 * value) + logits * 14  # the head's gradient, and a chunk of logits with theirs
    return weights + gradients + optimizer + loss


def bytes_per_token(sizes: ModelSizes, settings: TrainSettings, compiled: bool, checkpointed: bool) -> int:
    kept = sizes.checkpointed_bytes if checkpointed else sizes.compiled_bytes if compiled else sizes.training_bytes
    return kept * value_bytes(settings.dtype) // 2


def with_zero_stage(
    sizes: ModelSizes | None, arm: Arm, ranks: int, memory: int, longest: int, teacher_bytes: int = 0, lowest: int = 1
) -> Arm:
    """With `zero: auto` replaced by the lowest stage that fits the longest conversation, or else by the smallest.

    Lower stages communicate less. `teacher_bytes` are a live teacher's weights, which give way only if no stage fits.
    """
    if arm.train.zero != "auto":
        return arm
    # Stage 1 keeps whole gradients on the device, which leaves little for offloading to save.
    least = 2 if arm.train.offload else 1
    choices = [arm.train.model_copy(update={"zero": zero}) for zero in range(max(lowest, least), 4)]
    if sizes is None:  # no student
        return arm.model_copy(update={"train": choices[0]})
    trained, recomputes = trained_parameters(sizes, arm), arm.train.checkpointing is not False
    activations = max(longest, LEAST_ROOM) * bytes_per_token(sizes, arm.train, compiled=False, checkpointed=recomputes)
    needed = [state_bytes(sizes, choice, trained, ranks) + activations for choice in choices]
    rooms = [memory * USABLE_SHARE - held for held in (teacher_bytes, teacher_bytes // ranks, 0)]
    fitting = (choice for room in rooms for choice, need in zip(choices, needed, strict=True) if need <= room)
    return arm.model_copy(update={"train": next(fitting, choices[needed.index(min(needed))])})


def choose_budget(
    sizes: ModelSizes,
    settings: TrainSettings,
    trained: int,
    ranks: int,
    memory: int,
    typical_tokens: int,
    compiled: bool,
) -> Budget:
    """`memory` is a rank's whole share, not what is free now, so that a resumed run packs as the first did."""
    room = int(memory * USABLE_SHARE) - state_bytes(sizes, settings, trained, ranks)
    plain, checkpointed = (
        max(SMALLEST_PACK, room // bytes_per_token(sizes, settings, compiled, on)) for on in (False, True)
    )
    # Where most conversations need checkpointing anyway, its larger packs share more prefixes.
    if settings.checkpointing or (settings.checkpointing is None and plain < typical_tokens):
        return Budget(settings.pack_tokens or min(checkpointed, LARGEST_PACK), 0)
    return Budget(settings.pack_tokens or min(plain, LARGEST_PACK), None if settings.checkpointing is False else plain)


@dataclass(frozen=True)
class MemoryShares:
    """How a student and a live teacher share a rank. It follows from sizes alone, so a resumed run batches the same."""

    teacher: Placement
    room: int  # bytes for sampling, the teacher's pass and the student's pass, which take turns
    fits: bool


def share_with_teacher(
    settings: TeacherSettings, sizes: ModelSizes, student_bytes: int, ranks: int, memory: int, gpu: bool = True
) -> MemoryShares:
    """Places a teacher of these `sizes` beside `student_bytes`, such as `state_bytes`. `memory` is a rank's whole."""
    # Each rank has examples of its own, which rules out tensor parallelism. So does a head count of one.
    settings = settings.model_copy(update={"sharding": "zero3"}) if settings.sharding == "tensor" else settings
    left = int(memory * (1 - WORKING_SHARE)) - student_bytes
    placement = place_teacher(replace(sizes, key_value_heads=1), settings, left, ranks, gpu=gpu)
    room = int(memory * USABLE_SHARE) - student_bytes - placement.weight_bytes
    # These are estimates, so a run that seems not to fit is still tried, with smaller batches if memory runs out.
    return MemoryShares(placement, max(room, int(memory * LEAST_SHARE)), placement.fits and room > 0)

"""How a teacher is spread over the ranks of a task, and how large its packs are. Arithmetic only, without torch."""

from dataclasses import dataclass

from kdhpc.errors import KdhpcError
from kdhpc.model.sizes import EXPERT_TOKENS, ModelSizes, chunk_rows, value_bytes
from kdhpc.spec.models import TeacherSettings

USABLE = 0.92  # of the memory; the rest goes to fragmentation and to the libraries' workspaces
LOGIT_BYTES = 8  # with its copies
LEAST_PACK = 4096  # tokens; a form that leaves room for fewer does not count as fitting
# Gathering a layer takes the same time whatever the pack holds, so sharded teachers get all the room there is.
MOST_PACK = {"replicate": 98_304, "tensor": 98_304, "zero3": 262_144, "offload": 262_144}
MOST_PACK_ON_CPU = 65_536


@dataclass(frozen=True)
class Placement:
    sharding: str
    pack_tokens: int
    weight_bytes: int  # on each rank's device, with the layers that it has gathered
    token_bytes: int  # for each token of a pack
    fits: bool  # by this estimate, with the longest conversation
    prefetches: bool = False  # there is room for the next layer to arrive while one works


def logits_bytes(sizes: ModelSizes, gpu: bool = True) -> int:
    """What the head takes without gradients."""
    return LOGIT_BYTES * chunk_rows(sizes.vocabulary, gpu) * sizes.vocabulary


def place_teacher(
    sizes: ModelSizes, settings: TeacherSettings, memory: int, ranks: int, longest: int = 0, gpu: bool = True
) -> Placement:
    """The form that `settings` name, or the cheapest that fits into `memory` bytes a rank; else the smallest.

    ZeRO-3 comes before tensor parallelism because its gathers overlap with the work, and all-reduces do not.
    """
    if settings.sharding == "tensor" and (obstacle := _tensor_obstacle(sizes, settings, ranks)):
        raise KdhpcError(f"`teacher.sharding: tensor` cannot be used: {obstacle}. Use `zero3` or `auto`.")
    forms = [settings.sharding]
    if settings.sharding == "auto":
        forms = ["replicate"]
        if ranks > 1:
            forms += ["zero3"] if _tensor_obstacle(sizes, settings, ranks) else ["zero3", "tensor"]
        if gpu:
            forms.append("offload")
    placements = [_place(form, sizes, settings, memory, ranks, longest, gpu) for form in forms]
    return next((each for each in placements if each.fits), min(placements, key=lambda each: each.weight_bytes))


def _tensor_obstacle(sizes: ModelSizes, settings: TeacherSettings, ranks: int) -> str | None:
    if settings.precision == "fp8":
        return "its layers do not run in fp8"
    if sizes.experts:
        return "it would leave every expert on every rank"
    if sizes.key_value_heads % ranks:
        return f"{ranks} ranks cannot share {sizes.key_value_heads} key-value heads evenly"
    return None


def _rounded_down(tokens: int) -> int:
    """To 1 or 1.5 times a power of two: a little more free memory must not change the packs, and their rounding."""
    step = 1 << (tokens.bit_length() - 2)
    return tokens // step * step


def _place(
    form: str, sizes: ModelSizes, settings: TeacherSettings, memory: int, ranks: int, longest: int, gpu: bool
) -> Placement:
    width = value_bytes(settings.dtype)
    head, layer = sizes.vocabulary * sizes.hidden * width, sizes.layer_parameters * width
    whole = sizes.parameters * width
    held = {"replicate": whole, "tensor": whole // ranks + 2 * head, "zero3": whole // ranks + head, "offload": head}
    token_bytes, residual = sizes.inference_bytes * width // 2, 6 * sizes.hidden * width
    if form == "tensor":  # all but the residual stream is divided
        token_bytes = residual + (token_bytes - residual) // ranks
    expert_bytes = sizes.expert_bytes * width // 2
    logits = logits_bytes(sizes, gpu)

    def with_layers(gathered: int) -> Placement:
        weights = held[form] + (max(gathered * layer, head) if gathered else 0)
        free = int(memory * USABLE) - weights
        # Attention, the experts and the head each have their peak at another time.
        for_experts = max(free // (residual + expert_bytes), (free - EXPERT_TOKENS * expert_bytes) // residual)
        room = min(free // token_bytes, for_experts, (free + gathered * layer - logits) // residual)
        derived = _rounded_down(max(1024, min(room, MOST_PACK[form] if gpu else MOST_PACK_ON_CPU)))
        fits = room >= max(settings.pack_tokens or LEAST_PACK, longest)
        return Placement(form, settings.pack_tokens or derived, weights, token_bytes, fits, prefetches=gathered > 1)

    if form in ("replicate", "tensor"):
        return with_layers(0)
    return with_layers(2) if with_layers(2).fits else with_layers(1)

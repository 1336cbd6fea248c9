"""How a teacher is spread over the ranks of a task, and how large its packs are. Arithmetic only, without torch."""

from dataclasses import dataclass

from kdhpc.errors import KdhpcError
from kdhpc.model.sizes import ModelSizes
from kdhpc.spec.models import TeacherSettings

USABLE = 0.92  # of the memory; the rest goes to fragmentation and to the libraries' workspaces
LOGITS_IN_A_CHUNK = {"cuda": 2**29, "cpu": 2**24}
LOGIT_BYTES = 8  # with its copies
LEAST_PACK = 4096  # tokens; a form that leaves room for fewer does not count as fitting
# Gathering a layer takes the same time whatever the pack holds, so sharded teachers get all the room there is.
MOST_PACK = {"replicate": 98_304, "tensor": 98_304, "zero3": 262_144, "offload": 262_144}
MOST_PACK_ON_CPU = 32_768


@dataclass(frozen=True)
class Placement:
    sharding: str
    pack_tokens: int
    weight_bytes: int  # on each rank's device, with the layers that it has gathered
    token_bytes: int  # for each token of a pack
    fits: bool  # by this estimate, with the longest conversation


def place_teacher(
    sizes: ModelSizes, settings: TeacherSettings, memory: int, ranks: int, longest: int = 0, gpu: bool = True
) -> Placement:
    """The form that `settings` name, or the cheapest that fits into `memory` bytes a rank; else the smallest.

    ZeRO-3 comes before tensor parallelism because its gathers overlap with the work, and all-reduces do not.
    """
    if settings.sharding == "tensor" and (obstacle := _tensor_obstacle(sizes, ranks)):
        raise KdhpcError(f"`teacher.sharding: tensor` cannot be used: {obstacle}. Use `zero3` or `auto`.")
    forms = [settings.sharding]
    if settings.sharding == "auto":
        forms = ["replicate"]
        if ranks > 1:
            forms += ["zero3"] if _tensor_obstacle(sizes, ranks) else ["zero3", "tensor"]
        if gpu:
            forms.append("offload")
    placements = [_place(form, sizes, settings, memory, ranks, longest, gpu) for form in forms]
    return next((each for each in placements if each.fits), min(placements, key=lambda each: each.weight_bytes))


def _tensor_obstacle(sizes: ModelSizes, ranks: int) -> str | None:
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
    width = 4 if settings.dtype == "float32" else 2
    head = sizes.vocabulary * sizes.hidden
    # The layer at work, the next one arriving in a buffer and then in place, and a copy of the head.
    gathered = 3 * sizes.layer_parameters + 2 * head
    weights = {
        "replicate": sizes.parameters,
        "tensor": sizes.parameters // ranks + 2 * head,
        "zero3": sizes.parameters // ranks + gathered,
        "offload": gathered,
    }[form] * width
    token_bytes = sizes.inference_bytes * width // 2
    if form == "tensor":  # all but the residual stream is divided
        residual = 6 * sizes.hidden * width
        token_bytes = residual + (token_bytes - residual) // ranks
    room = int(memory * USABLE - weights - LOGIT_BYTES * LOGITS_IN_A_CHUNK["cuda" if gpu else "cpu"]) // token_bytes
    derived = _rounded_down(max(1024, min(room, MOST_PACK[form] if gpu else MOST_PACK_ON_CPU)))
    needed = max(settings.pack_tokens or LEAST_PACK, longest)
    return Placement(form, settings.pack_tokens or derived, weights, token_bytes, room >= needed)

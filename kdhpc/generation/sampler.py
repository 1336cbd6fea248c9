"""A model's current weights made ready for a roll-out, however the ranks hold them.

Plays a rank's episodes to their ends, as many at a time as fit.
"""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from kdhpc.devices import fast_paths
from kdhpc.errors import KdhpcError
from kdhpc.generation.decoder import Decoder, Full, Policy, StockDecoder, capture
from kdhpc.generation.environment import Environment
from kdhpc.generation.episode import Episode, Prompt
from kdhpc.generation.shared_decoder import SharedDecoder
from kdhpc.model.compiling import fault_of
from kdhpc.model.memory import is_out_of_memory, release_memory
from kdhpc.model.mesh import Mesh, beat, patient
from kdhpc.model.packed import PackedModel
from kdhpc.model.self_check import typical_error
from kdhpc.model.structure import text_config
from kdhpc.patches.deepspeed import is_partitioned
from kdhpc.patches.transformers import using_attention
from kdhpc.progress import fall_back

GATHERED_SHARE = 0.7  # of the room: the most that a ZeRO-3 model's whole weights may take


def decoder_for(policy: Policy, max_tokens: int) -> type[Decoder]:
    """The shared one where the model allows it, once it has reproduced the plain forward pass."""
    packed, method = policy.packed, policy.packed.method
    same_rope = method.rope_switch is None or max_tokens <= method.rope_switch
    spares_head = "logits_to_keep" in inspect.signature(packed.model.forward).parameters
    if not (method.shares_prefixes and same_rope and spares_head):
        return StockDecoder
    if method.shared_decoding is None:
        if fault := shared_decoder_fault(policy):
            fall_back(f"{type(packed.model).__name__} decodes on its own cache, and shares no prefixes: {fault}.")
        packed.method = replace(method, shared_decoding=not fault)
    return SharedDecoder if packed.method.shared_decoding else StockDecoder


def shared_decoder_fault(policy: Policy) -> str | None:
    """Prompts with a common prefix, a step, results of unequal length, and another step, beside the plain logits."""
    seen: list[Tensor] = []

    class Recording(Policy):
        def choose(self, logits: Tensor, keys: Tensor) -> Tensor:
            seen.append(logits[keys.argsort()])  # by episode, whatever the order of the rows
            return super().choose(logits, keys)

    # FlexAttention, which may read the prompts, treats whole blocks of 128 keys apart from partial ones.
    shared = min(300, (policy.packed.sizes.context or 600) // 2) if "flex" in policy.packed.method.kernels else 5
    tokens = np.random.default_rng(0).integers(policy.vocabulary // 2, size=(4, shared + 11)).tolist()
    prompts = [Prompt(row, "", tokens[0][:shared] + own[shared:][: 2 + row], [], {}) for row, own in enumerate(tokens)]
    episodes = [Episode(prompt, seed=1000 * prompt.row) for prompt in prompts]
    decoder, paths = SharedDecoder(Recording(**vars(replace(policy, capture=None))), episodes), []
    try:
        for _ in range(2):
            paths += [list(episode.tokens) for episode in decoder.episodes]
            decoder.next_tokens(decoder.episodes)
            for episode, own in zip(episodes, tokens, strict=True):
                episode.read(own[-1 - episode.prompt.row :])
    except Exception as error:
        if policy.lockstep:  # the other ranks are in the middle of this pass
            raise
        return fault_of(error)
    device = policy.packed.mesh.device
    with using_attention(text_config(policy.model), "eager"):
        plain = [policy.model(input_ids=torch.tensor([path], device=device), use_cache=False) for path in paths]
    error_size = typical_error(torch.cat(seen), torch.stack([output.logits[0, -1] for output in plain]))
    if error_size <= 2 * policy.packed.method.tolerance:
        return None
    return f"a trial differs from its plain forward pass by {error_size:.1e}"


@contextmanager
def acting(packed: PackedModel, vocabulary: int, temperature: float, room: int) -> Iterator[Policy]:
    """All ranks enter together, with the same `room`, inside the engine's forward pass if the model has one."""
    model, allowed = packed.model, fast_paths(packed.mesh.device.type == "cuda")
    replays = capture if "graphs" in allowed and packed.method.replays else None
    if not is_partitioned(model):
        yield Policy(packed, model, vocabulary, temperature, room, replays)
        return
    whole = sum(weight.ds_numel * weight.element_size() for weight in model.parameters())
    if whole <= room * GATHERED_SHARE:
        copies = {id(weight): _gathered(weight, packed.mesh) for weight in model.parameters()}
        yield Policy(packed, _twin(model, copies), vocabulary, temperature, room - whole, replays)
        return
    with _in_lockstep(packed):
        yield Policy(packed, model, vocabulary, temperature, room, lockstep=True)


@contextmanager
def _in_lockstep(packed: PackedModel) -> Iterator[None]:
    """Each forward pass is a collective. A rank whose episodes have ended makes idle ones until all have."""
    mesh = packed.mesh

    def announce(*_: Any) -> None:
        mesh.any(True)

    with packed.model.register_forward_pre_hook(announce, prepend=True):
        yield
    while mesh.any(False):
        packed.model(input_ids=torch.zeros(1, 2, dtype=torch.long, device=mesh.device), use_cache=False)


def _gathered(weight: Any, mesh: Mesh) -> nn.Parameter:
    """A copy. DeepSpeed's own gathering fails on the weights that its engine has begun to fetch ahead."""
    own = weight.ds_tensor.to(mesh.device)
    whole = own.new_empty(mesh.size, len(own))
    dist.all_gather(list(whole), own)
    return nn.Parameter(whole.flatten()[: weight.ds_numel].view(weight.ds_shape), requires_grad=False)


def _twin(module: nn.Module, copies: dict[int, nn.Parameter]) -> nn.Module:
    """The same module on copies of its weights and without hooks, so that ZeRO-3 does not see its forward pass."""
    twin = object.__new__(type(module))
    no_hooks = {name: empty for name, empty in vars(nn.Module()).items() if "hook" in name}
    weights = {name: copies.get(id(weight)) for name, weight in module._parameters.items()}
    children = {name: None if child is None else _twin(child, copies) for name, child in module._modules.items()}
    vars(twin).update(vars(module) | no_hooks, _parameters=weights, _modules=children)
    return twin


MOST_AT_A_TIME = 512  # each may hold a process and a socket
# Results are read once this many episodes wait for each that still samples: a few long turns then hold up nobody.
# The rule counts tokens and never seconds, so that a resumed run forms the same batches.
WAITING_FOR_EACH = 3


def roll_out(
    packed: PackedModel, environment: Environment, episodes: Sequence[Episode], temperature: float, room: int
) -> None:
    """All ranks call it together, also with no episodes. `room` is the bytes that it may use."""
    with acting(packed, environment.vocabulary, temperature, room) as policy:
        kind, most = decoder_for(policy, environment.max_tokens), MOST_AT_A_TIME
        while unfinished := [episode for episode in episodes if not episode.ending]:
            # Those that were broken off come first, since they may hold a state.
            unfinished.sort(key=lambda episode: (len(episode) == len(episode.prompt.tokens), len(episode)))
            decoder = kind(policy, unfinished[:most])
            if not _play(decoder, environment, policy.lockstep):
                most = len(decoder.episodes) // 2
                del decoder
                release_memory()
    with patient():
        environment.settle()


def _play(decoder: Decoder, environment: Environment, lockstep: bool) -> bool:
    """False if the episodes outgrew the memory. Their tokens are kept, so they can go on in a smaller batch."""
    sampling, waiting = list(decoder.episodes), []
    try:
        while sampling:
            tokens = decoder.next_tokens(sampling)
            beat()
            goes_on = [environment.append(episode, token) for episode, token in zip(sampling, tokens, strict=True)]
            waiting += [episode for episode, going in zip(sampling, goes_on, strict=True) if not going]
            sampling = [episode for episode, going in zip(sampling, goes_on, strict=True) if going]
            if len(waiting) > WAITING_FOR_EACH * len(sampling):
                with patient():  # tools have time limits of their own
                    sampling, waiting = sampling + [episode for episode in waiting if environment.answer(episode)], []
    except Exception as error:
        if not isinstance(error, Full) and (lockstep or not is_out_of_memory(error)):
            raise
        if len(decoder.episodes) == 1:
            raise KdhpcError(
                f"Out of memory on a single episode of {len(sampling[0]):,} tokens. Lower data.max_tokens, or make "
                "room with train.zero: 3, teacher.sharding: zero3 or student.lora."
            ) from None
        with patient():
            for episode in waiting:
                environment.answer(episode)
        return False
    return True

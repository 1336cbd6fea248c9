"""The memory and time of each GPU stage, by the arithmetic that the stages themselves decide with.

The memory and time of on-policy work, where a live teacher stays beside the student.

Settings with which a stage would fit its GPUs. Each is tried by the estimate before it is offered.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from kdhpc.cache.plan import GPU_FLOPS
from kdhpc.data.packing import CONTEXT, PROSE, Tree, plan_step, step_cost
from kdhpc.model.sizes import ModelSizes, Placement, logits_bytes, place_teacher, value_bytes
from kdhpc.planning.workload import Packed, Workload, packed
from kdhpc.spec.arm import Arm
from kdhpc.spec.sections import LoraSettings, TeacherSettings, TrainSettings
from kdhpc.spec.site import Resources
from kdhpc.tasks.on_policy.settings import OnPolicySettings
from kdhpc.training.budget import (
    EVALUATION_PACK,
    USABLE_SHARE,
    bytes_per_token,
    choose_budget,
    share_with_teacher,
    state_bytes,
    trained_parameters,
    with_zero_stage,
)
from kdhpc.training.schedule import Schedule

GIB = 2**30
ASSUMED_MEMORY_GIB = 80
LARGEST_HOST_GIB = 2048  # few GPU nodes have more
START_SECONDS = 120  # for one job to load its model and compile
HOST_LINK = 20e9  # bytes a second, for offloaded weights and optimizers
SIMULATED_STEPS = 4


@dataclass(frozen=True)
class Machine:
    """What one job of a stage gets."""

    ranks: int = 1
    memory: int = ASSUMED_MEMORY_GIB * GIB  # of one GPU
    is_known: bool = False  # the site file gives that memory
    host_memory: int | None = None  # of all its nodes
    flops: float = GPU_FLOPS
    nodes: int = 1

    @classmethod
    def of(cls, resources: Resources, flops: float) -> "Machine":
        stated = resources.gpu_memory_gb if resources.gpus else None
        amount = (resources.memory or "0").upper().removesuffix("B")
        host = None if amount == "0" else int(amount[:-1]) * 1024 ** " KMGT".index(amount[-1]) * resources.nodes
        memory = int((stated or ASSUMED_MEMORY_GIB) * GIB)
        return cls(resources.ranks, memory, bool(stated), host or None, flops, resources.nodes)

    def with_ranks(self, ranks: int) -> "Machine":
        """More nodes of the same kind."""
        times = ranks // self.ranks
        return replace(
            self, ranks=ranks, nodes=self.nodes * times, host_memory=self.host_memory and self.host_memory * times
        )

    @property
    def host_limit(self) -> int:
        return self.host_memory or self.nodes * LARGEST_HOST_GIB * GIB


@dataclass(frozen=True)
class Demand:
    """What a stage asks of its machine."""

    layout: str
    peak_bytes: int  # on one GPU, with the packs that the stage will choose
    least_bytes: int  # the same with only the largest conversation
    fits: bool
    seconds: float  # for all its work, in one job
    host_bytes: int = 0
    steps: int = 0
    zero: int | str | None = None  # a student's ZeRO stage
    shared: float | None = None  # the share of its tokens that merged prefixes save


def _seconds(packs: list[Packed], sizes: ModelSizes, machine: Machine) -> float:
    return sum(pack.cost for pack in packs) * sizes.flops_per_token / machine.flops


def teacher_bytes(sizes: ModelSizes, placement: Placement, tokens: int) -> int:
    return placement.weight_bytes + logits_bytes(sizes) + tokens * placement.token_bytes


def offloaded_bytes(sizes: ModelSizes, settings: TeacherSettings, placement: Placement) -> int:
    return sizes.parameters * value_bytes(settings.dtype) if placement.sharding == "offload" else 0


def teacher_packs(
    sizes: ModelSizes, settings: TeacherSettings, work: Workload, machine: Machine
) -> tuple[Placement, list[Packed]]:
    placement = place_teacher(sizes, settings, machine.memory, machine.ranks, work.largest)
    return placement, packed(work.taught, placement.pack_tokens, sizes)


def teaching(sizes: ModelSizes, settings: TeacherSettings, work: Workload, machine: Machine) -> Demand:
    placement, packs = teacher_packs(sizes, settings, work, machine)
    seconds = _seconds(packs, sizes, machine) * work.scale / machine.ranks
    weights = offloaded_bytes(sizes, settings, placement)
    seconds = max(seconds, len(packs) * work.scale / machine.ranks * weights / machine.ranks / HOST_LINK)
    tokens = round(sum(pack.tokens for pack in packs) * work.scale)
    return Demand(
        layout=f"{placement.sharding}, packs of {placement.pack_tokens:,} tokens",
        peak_bytes=teacher_bytes(sizes, placement, max(work.largest, min(placement.pack_tokens, tokens))),
        least_bytes=teacher_bytes(sizes, placement, work.largest),
        fits=placement.fits,
        seconds=seconds,
        host_bytes=weights,
        shared=1 - sum(pack.tokens for pack in packs) / sum(map(len, work.taught)) if packs else 0,
    )


def training(sizes: ModelSizes, arm: Arm, work: Workload, machine: Machine, reserved_bytes: int = 0) -> Demand:
    """`reserved_bytes` are held beside the student: a teacher's head, or a live teacher."""
    arm = with_zero_stage(
        sizes, arm, machine.ranks, machine.memory, min(work.largest, arm.train.max_tokens or work.largest)
    )
    settings, trained = arm.train, trained_parameters(sizes, arm)
    trees = [tree.cut(settings.max_tokens)[0] for tree in work.sample] if settings.max_tokens else work.sample
    trees = [tree for tree in trees if len(tree)] or work.sample
    largest = work.largest
    if settings.max_tokens and work.longest > settings.max_tokens:
        largest = max(settings.max_tokens, *map(len, trees))
    typical = int(np.median([len(tree) for tree in trees]))
    memory = machine.memory - reserved_bytes
    budget = choose_budget(sizes, settings, trained, machine.ranks, memory, typical, compiled=True)
    state = state_bytes(sizes, settings, trained, machine.ranks) + reserved_bytes
    thinking = arm.think.passes if arm.think and sizes.masked else (1,)  # a causal model redoes only its slots
    largest *= max(thinking)

    def held(tokens: int, checkpointed: bool) -> int:
        return state + tokens * bytes_per_token(sizes, settings, compiled=True, checkpointed=checkpointed)

    # A few steps are dealt out as the loop would. Where the sample is less than a batch, it stands for fewer ranks.
    examples, chance = max(1, work.rows - work.held_out), np.random.default_rng(0)
    schedule, whole_batch = Schedule(settings, examples), min(settings.batch, examples)
    batch = min(whole_batch, len(trees))
    ranks = max(1, round(machine.ranks * batch / whole_batch))
    step_seconds, pack_sizes, unmerged = [], [], 0
    for _ in range(SIMULATED_STEPS):
        chosen = [trees[index] for index in chance.permutation(len(trees))[:batch]]
        packs_of = [
            [pack for members in own for pack in packed([chosen[index] for index in members], budget.tokens, sizes)]
            for own in plan_step(chosen, ranks, budget.tokens, sizes.cost)
        ]
        unmerged += sum(map(len, chosen))
        pack_sizes += [pack.tokens for packs in packs_of for pack in packs]
        slowest = step_cost([p.cost * _passes(arm, budget.checkpoints(p.tokens)) for p in packs] for packs in packs_of)
        step_seconds.append(
            slowest * sizes.flops_per_token / machine.flops * ranks / batch * whole_batch / machine.ranks
        )
    filled = examples / (schedule.steps_per_epoch * whole_batch)  # an epoch's last batch is smaller
    offloaded = trained * 16 * settings.offload
    step = float(np.mean(step_seconds) * np.mean(thinking)) * filled + offloaded / 2 / machine.ranks / HOST_LINK
    evaluations = 1 + math.ceil(schedule.steps / (settings.eval_every or math.ceil(schedule.planned / 4)))
    least = held(largest, settings.checkpointing is not False)
    return Demand(
        layout=_layout(settings, budget.tokens, any(map(budget.checkpoints, (largest, *pack_sizes)))),
        peak_bytes=max(held(tokens, budget.checkpoints(tokens)) for tokens in (largest, *pack_sizes)),
        least_bytes=least,
        fits=least <= machine.memory * USABLE_SHARE,
        seconds=schedule.steps * step + evaluations * evaluation(sizes, settings, work, machine).seconds,
        host_bytes=offloaded,
        steps=schedule.steps,
        zero=settings.zero,
        shared=1 - sum(pack_sizes) / unmerged,
    )


def _passes(arm: Arm, checkpointed: bool) -> int:
    """A step's work in forward passes. Frozen weights need no gradient."""
    return (2 if arm.student.lora else 3) + checkpointed


def _layout(settings: TrainSettings, pack_tokens: int, checkpointed: bool) -> str:
    zero = f"ZeRO-{settings.zero}{' with offload' * settings.offload}"
    return f"{zero}, packs of {pack_tokens:,} tokens{', checkpointing' * checkpointed}"


def evaluation(sizes: ModelSizes, settings: TrainSettings, work: Workload, machine: Machine) -> Demand:
    """Of one student, which every rank holds whole."""
    width, share = value_bytes(settings.dtype), work.held_out / work.rows
    seconds = _seconds(work.packs(EVALUATION_PACK, sizes), sizes, machine) * work.scale * share / machine.ranks
    fixed, each = sizes.parameters * width + logits_bytes(sizes), sizes.inference_bytes * width // 2
    tokens = max(work.largest, min(EVALUATION_PACK, round(work.tokens * share / machine.ranks)))
    least = fixed + work.largest * each
    return Demand("replicate", fixed + tokens * each, least, fixed + tokens * each <= machine.memory, seconds)


DECODE_SECONDS, MEMORY_LINK = 0.005, 2e12  # a step of sampling takes this long, and reads the weights at this rate


def _new_tokens(settings: OnPolicySettings) -> int:
    return settings.max_new_tokens * (settings.max_turns if settings.tools else 1)


def sampling_seconds(sizes: ModelSizes, settings: OnPolicySettings) -> float:
    """For one roll-out, whose episodes advance together."""
    return _new_tokens(settings) * (DECODE_SECONDS + 2 * sizes.parameters / MEMORY_LINK)


def _episodes(tree: Tree, settings: OnPolicySettings, number: int) -> Tree:
    """A prompt with its samples, each as long as the limits allow."""
    new_tokens = _new_tokens(settings)
    nodes, _ = tree.paths()[-1]
    answers = np.flatnonzero(np.diff(tree.kinds[nodes] != CONTEXT, prepend=False))[::2]
    prompt = tree.tokens[nodes[: answers[0 if settings.start == "first" else -1] if len(answers) else None]]
    kinds = np.repeat(np.array([CONTEXT, PROSE], np.uint8), [len(prompt), new_tokens])
    own = range(number * settings.samples, (number + 1) * settings.samples)
    return Tree.from_paths([(np.append(prompt, np.full(new_tokens, token, np.int32)), kinds) for token in own])


def acting(student: ModelSizes, teacher: ModelSizes, arm: Arm, work: Workload, machine: Machine) -> Demand:
    """An on-policy arm's training."""
    assert arm.on_policy is not None and arm.teacher is not None and arm.data is not None
    longest = work.largest + arm.on_policy.max_turns * arm.on_policy.max_new_tokens
    longest = min(longest, arm.data.max_tokens, arm.train.max_tokens or longest)
    weights = teacher.parameters * value_bytes(arm.teacher.dtype)
    staged = with_zero_stage(student, arm, machine.ranks, machine.memory, longest, weights)
    trees = [_episodes(tree, arm.on_policy, number) for number, tree in enumerate(work.sample)]
    tokens = round(work.rows * np.mean([len(tree) for tree in trees]))
    work = replace(work, sample=trees, tokens=tokens, largest=max(map(len, trees)))
    held = state_bytes(student, staged.train, trained_parameters(student, arm), machine.ranks)
    shares = share_with_teacher(arm.teacher, teacher, held, machine.ranks, machine.memory)
    own = training(student, staged, work, machine, shares.teacher.weight_bytes)
    reading = teaching(teacher, arm.teacher.model_copy(update={"sharding": shares.teacher.sharding}), work, machine)
    step = sampling_seconds(student, arm.on_policy) + reading.seconds * min(1, arm.train.batch / work.rows)
    return replace(
        own,
        layout=f"{own.layout}; teacher: {shares.teacher.sharding}",
        least_bytes=max(own.least_bytes, held + teacher_bytes(teacher, shares.teacher, work.largest)),
        fits=own.fits and shares.fits,
        seconds=own.seconds + own.steps * arm.on_policy.fraction * step,
        host_bytes=own.host_bytes + reading.host_bytes,
    )


def rolling_out(actor: ModelSizes, teacher: ModelSizes, arm: Arm, work: Workload, machine: Machine) -> Demand:
    """The evaluation of one model by its episodes."""
    assert arm.on_policy is not None and arm.teacher is not None
    own = evaluation(actor, arm.train, work, machine)
    held = 0 if actor == teacher else actor.parameters * value_bytes(arm.train.dtype)
    shares = share_with_teacher(arm.teacher, teacher, held, machine.ranks, machine.memory, gpu=True)
    least = held + teacher_bytes(teacher, shares.teacher, work.largest)
    seconds = own.seconds + sampling_seconds(actor, arm.on_policy)
    return Demand(f"teacher: {shares.teacher.sharding}", least, least, shares.fits, seconds)


MOST_RANKS, FEWEST_TOKENS = 256, 512


def _more_ranks(machine: Machine) -> list[int]:
    return [machine.ranks << power for power in range(1, (MOST_RANKS // machine.ranks).bit_length())]


def _shorter(work: Workload) -> list[int]:
    """Powers of two, longest first."""
    return [2**power for power in range((work.longest - 1).bit_length())[::-1] if 2**power >= FEWEST_TOKENS]


def _on_the_host(size: int, machine: Machine) -> str:
    """A condition to add where the site file does not give the nodes' memory."""
    return f", if the nodes have {size / GIB:,.0f} GiB of memory for it" if size and not machine.host_memory else ""


def for_teacher(sizes: ModelSizes, settings: TeacherSettings, work: Workload, machine: Machine) -> Iterator[str]:
    def place(sharding: str, ranks: int, longest: int) -> Placement:
        changed = settings.model_copy(update={"sharding": sharding, "pack_tokens": None})
        return place_teacher(sizes, changed, machine.memory, ranks, longest)

    def fits(placement: Placement) -> bool:
        return placement.fits and offloaded_bytes(sizes, settings, placement) <= machine.host_limit

    if fits(chosen := place("auto", machine.ranks, work.largest)):
        packs = ", without teacher.pack_tokens" if settings.pack_tokens else ""
        host = _on_the_host(offloaded_bytes(sizes, settings, chosen), machine)
        yield f"teacher.sharding: {chosen.sharding}{packs}{host}"
    for longest, ranks in product([work.largest, *_shorter(work)], _more_ranks(machine)):
        if place("zero3", ranks, longest).fits:
            cut = f" and data.max_tokens: {longest}" if longest < work.largest else ""
            yield f"{ranks} GPUs for each task, with teacher.sharding: zero3{cut}"
            break
    fitting = (longest for longest in _shorter(work) if fits(place(settings.sharding, machine.ranks, longest)))
    if longest := next(fitting, 0):
        yield f"data.max_tokens: {longest}"


def for_arm(arm: Arm, demand: Callable[[Arm, int], Demand], work: Workload, machine: Machine) -> Iterator[str]:
    """`demand` takes an arm and a number of ranks."""

    def tried(base: Arm = arm, ranks: int = machine.ranks, **changes: object) -> Demand:
        return demand(base.model_copy(update={"train": base.train.model_copy(update=changes)}), ranks)

    def fits(base: Arm = arm, ranks: int = machine.ranks, **changes: object) -> bool:
        found = tried(base, ranks, **changes)
        return found.fits and found.host_bytes <= machine.with_ranks(ranks).host_limit

    if arm.train.checkpointing is False and fits(checkpointing=True):
        yield "train.checkpointing: true"
    if arm.teacher and fits(arm.model_copy(update={"teacher": arm.teacher.model_copy(update={"sharding": "auto"})})):
        yield "teacher.sharding: auto"
    if fits(zero=3):
        yield "train.zero: 3"
    elif fits(zero=3, offload=True):
        host = _on_the_host(tried(zero=3, offload=True).host_bytes, machine)
        yield f"train.zero: 3 with train.offload: true{host}"
    if arm.train.offload and fits(offload=False):
        yield "train.offload: false"
    if ranks := next((ranks for ranks in _more_ranks(machine) if fits(ranks=ranks, zero=3)), 0):
        yield f"{ranks} GPUs with train.zero: 3"
    if fits(arm.model_copy(update={"student": arm.student.model_copy(update={"lora": LoraSettings()})})):
        yield "student.lora: {}"
    if not arm.teacher and (longest := next((longest for longest in _shorter(work) if fits(max_tokens=longest)), 0)):
        yield f"train.max_tokens: {longest}"
    if arm.teacher:
        yield "a smaller `teacher` for this arm"

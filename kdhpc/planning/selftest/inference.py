"""Checks of what needs no training: the software, the attention kernels, decoding and the network.

Checks of a teacher: its states against the plain forward pass, fp8, experts, and its speed.
"""

import platform
import time
from collections.abc import Callable
from importlib.metadata import version
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from kdhpc.cache.writer import TokenTargets
from kdhpc.data.tree import Tree
from kdhpc.devices import fast_paths, require_usable_gpus
from kdhpc.generation.decoder import Policy, Step, capture
from kdhpc.generation.episode import Episode, Prompt
from kdhpc.generation.sampler import decoder_for
from kdhpc.model.attention import Call
from kdhpc.model.forest import Reach
from kdhpc.model.kernels import has_cudnn_attention
from kdhpc.model.memory import free_bytes
from kdhpc.model.mesh import Mesh
from kdhpc.model.packed import PackedModel
from kdhpc.model.self_check import kernel_fault, typical_error
from kdhpc.model.sizes import place_teacher, sizes_of
from kdhpc.model.teacher import Teacher, product_fault
from kdhpc.planning.selftest import workloads
from kdhpc.planning.selftest.workloads import CODER_480B, QWEN3_8B, QWEN3_600M, Bench, Figures, speeds, tokens_in
from kdhpc.spec.sections import Contents, TeacherSettings

KERNELS = {"cudnn": "runs", "flash": "runs", "flex": "flex"}
EPISODES, DECODED, LEAST_AGREEMENT = 16, 32, 0.9  # rounding sways a few draws, as the captured step reads more slots


def versions(bench: Bench) -> Figures:
    found: Figures = {name: version(name) for name in ("kdhpc", "torch", "transformers", "deepspeed")}
    found |= {"python": platform.python_version(), "dtype": bench.dtype_name, "ranks": bench.mesh.size}
    if not bench.on_gpu:
        return found | {"device": f"CPU, {torch.get_num_threads()} threads"}
    nccl = ".".join(map(str, torch.cuda.nccl.version()))
    allowed = ",".join(sorted(fast_paths(on_gpu=True)))
    return found | {
        "device": require_usable_gpus(),
        "cudnn": torch.backends.cudnn.version(),
        "nccl": nccl,
        "fast_paths": allowed,
    }


def attention(bench: Bench, name: str) -> Figures:
    """Values and gradients on a nested forest, with grouped heads, and with all else that the kernel serves."""
    if name == "cudnn" and not has_cudnn_attention(bench.device):
        return {"skipped": "this GPU has no cuDNN attention"}
    heads, size = (16, 128) if bench.on_gpu else (4, 32)
    plain = Call(heads, heads // 2, size, size, bench.dtype, None, False, Reach())
    softcap, reach = (2.0, Reach(window=300)) if name == "flex" else (None, Reach())
    calls = [plain, Call(4, 2, 64, 64, bench.dtype, softcap, True, reach)]
    return {"shapes": len(calls), "fault": kernel_fault(KERNELS[name], calls, bench.device, backward=True)}


def start_up(bench: Bench) -> Figures:
    """A student's own check of its kernels and compiled layers, which tells of what it gives up by falling back."""
    packed = PackedModel(bench.model(QWEN3_600M, layers=2), Mesh(device=bench.device))
    packed.verify()
    names = {"runs": "cuDNN attention" if bench.on_gpu else "fused CPU attention", "flex": "FlexAttention"}
    used = [names[kernel] for kernel in packed.method.kernels]
    return {"fast_paths": ", ".join([*used, "compiled layers"] if packed.method.compiled else used)}


@torch.no_grad()
def decoding(bench: Bench) -> Figures:
    """A CPU replays a trace, which like a CUDA graph repeats the same operations on the same memory."""
    if bench.on_gpu and "graphs" not in fast_paths(on_gpu=True):
        return {"skipped": "KDHPC_WITHOUT turns graphs off"}
    packed = PackedModel(bench.model(QWEN3_600M).requires_grad_(False), Mesh(device=bench.device)).eval()
    packed.verify(compile_layers=False)
    trees = bench.conversations(EPISODES, 400, 112, 0.1)

    def decode(replays: Callable[[Step, Tensor], Step] | None) -> tuple[Tensor, float]:
        """Both runs go on with the same tokens, whatever they draw."""
        policy = Policy(packed, packed.model, packed.sizes.vocabulary, 1.0, free_bytes(bench.device) // 2, replays)
        episodes = [Episode(Prompt(n, "", tree.tokens.tolist(), [], {}), seed=n << 20) for n, tree in enumerate(trees)]
        decoder, drawn = decoder_for(policy, 1024)(policy, episodes), []
        for number in range(DECODED + 1):
            if number == 1:  # the first step also reads the prompts, and is captured
                began = time.perf_counter()
            drawn.append(decoder.next_tokens(decoder.episodes))
            for episode in episodes:
                episode.append(number)
        return torch.tensor(drawn), len(decoder.episodes) * DECODED / (time.perf_counter() - began)

    def trace(step: Step, inputs: Tensor) -> Any:
        return make_fx(lambda inputs: step(inputs))(inputs)

    (eager, eager_rate), (replayed, rate) = decode(None), decode(capture if bench.on_gpu else trace)
    agreement = (eager == replayed).double().mean().item()
    figures = {
        "agreement": round(agreement, 3),
        "tokens_per_second": round(rate),
        "eager_tokens_per_second": round(eager_rate),
    }
    return figures | {"fault": agreement < LEAST_AGREEMENT and "Replayed steps draw other tokens than eager ones."}


def all_reduce(bench: Bench) -> Figures:
    mesh, rounds = bench.mesh, 10
    values = torch.ones((256 if bench.on_gpu else 8) << 18, device=bench.device)

    def work() -> None:
        values.fill_(1)
        for _ in range(rounds):
            dist.all_reduce(values)

    # What each rank's link carries, as nccl-tests reckons it.
    rate = rounds * values.nbytes * 2 * (mesh.size - 1) / mesh.size / bench.seconds(work)
    right = torch.allclose(values, torch.full_like(values, float(mesh.size) ** rounds), rtol=1e-4, atol=0)
    figures = {"ranks": mesh.size, "backend": dist.get_backend(), "bus_gb_per_second": round(rate / 1e9, 3)}
    return figures | {"fault": not right and "The sums are wrong."}


LAYERS = 8


def _teacher(bench: Bench, sizes: dict[str, int], layers: int, precision: Literal["full", "fp8"] = "full") -> Teacher:
    """Whole on each device."""
    memory, dtype = free_bytes(bench.device), "bfloat16" if precision == "fp8" else bench.dtype_name
    settings = TeacherSettings(model="random", dtype=dtype, precision=precision, sharding="replicate")
    model = bench.model(sizes, layers, getattr(torch, dtype)).requires_grad_(False)
    placement = place_teacher(sizes_of(model.config.to_dict()), settings, memory, ranks=1, gpu=bench.on_gpu)
    return Teacher(model, settings, placement, Mesh(device=bench.device))


def _teaching_seconds(bench: Bench, teacher: Teacher, trees: list[Tree]) -> float:
    """From packs to top-k targets on the host. The teach stage builds packs in a thread, beside the work."""
    packed = teacher.packed
    targets = TokenTargets(Contents(), packed.sizes.vocabulary, teacher.head(), bench.dtype)
    packs = [packed.pack([trees[number] for number in group]) for group in packed.split(trees, teacher.pack_tokens)]

    def work(_: Any) -> list[torch.Tensor]:
        return [tensor.cpu() for pack in packs for tensor in targets.compute(packed, pack).values()]

    return bench.seconds(lambda: teacher.run(work))


@torch.no_grad()
def _against_the_plain_pass(bench: Bench, teacher: Teacher, trees: list[Tree]) -> Figures:
    """The last conversation of a pack, which has the most others before it."""
    pack = teacher.packed.pack(trees)
    actual = teacher.run(lambda packed: packed(pack).last)[-pack.target_counts[-1] :]
    [row] = workloads.rows_of(trees[-1:], bench.device)
    error = typical_error(actual, workloads.supervised_states(teacher.packed.model, *row))
    wrong = not error <= teacher.packed.method.tolerance
    return {"error": float(f"{error:.2g}"), "fault": wrong and "Its states differ from the plain forward pass's."}


def dense(bench: Bench, precision: Literal["full", "fp8"]) -> Figures:
    may_lack_fp8 = bench.on_gpu and (torch.version.hip or torch.cuda.get_device_capability(bench.device) < (8, 9))
    if precision == "fp8" and may_lack_fp8 and product_fault(bench.device):
        return {"skipped": "this GPU has no fp8"}
    teacher, trees = _teacher(bench, QWEN3_8B, LAYERS, precision), bench.workload(shared=True)
    if precision == "full":
        figures = _against_the_plain_pass(bench, teacher, trees[:4])
    else:
        figures = {"kl_to_bfloat16": (kl := teacher.fp8_kl(trees[:4])) and float(f"{kl:.2g}")}
    rate = tokens_in(trees) / _teaching_seconds(bench, teacher, trees)
    return {"layers": teacher.packed.sizes.layers, "tokens_per_second": round(rate), **figures}


def experts(bench: Bench) -> Figures:
    teacher, trees = _teacher(bench, CODER_480B, layers=1), bench.workload(shared=True)
    figures = _against_the_plain_pass(bench, teacher, trees[:4])
    rate = tokens_in(trees) / _teaching_seconds(bench, teacher, trees)
    return {"experts": teacher.packed.sizes.experts, "tokens_per_second": round(rate), **figures}


@torch.no_grad()
def speed(bench: Bench, shared: bool) -> Figures:
    trees = bench.workload(shared)
    ours = _teaching_seconds(bench, _teacher(bench, QWEN3_8B, LAYERS), trees)
    model, rows = bench.model(QWEN3_8B, LAYERS), workloads.rows_of(trees, bench.device)
    name = workloads.tune(model)
    return speeds(tokens_in(trees), ours, bench.seconds(lambda: [workloads.teach(model, *row) for row in rows]), name)

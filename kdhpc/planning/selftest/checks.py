"""The checks of `kdhpc selftest`. Each runs kdhpc's own code on random models, and returns its figures.

A check of correctness compares a fast path with the plain one, and names a `fault` if they differ. A check of speed
times kdhpc beside tuned `transformers`. They cover the software and the kernels, then the teacher, then training.
"""

import copy
import math
import platform
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from importlib.metadata import version
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from kdhpc.cache.top_k import Sparse
from kdhpc.cache.writer import TokenTargets
from kdhpc.data.packing import Pack, Tree, make_pack
from kdhpc.devices import fast_paths, require_usable_gpus
from kdhpc.files import read_json, write_json
from kdhpc.generation.decoder import Policy, Step, capture
from kdhpc.generation.episode import Episode, Prompt
from kdhpc.generation.sampler import decoder_for
from kdhpc.model.compiling import relative_error
from kdhpc.model.kernels import Reach, has_cudnn_attention
from kdhpc.model.memory import free_bytes, peak_bytes, release_memory, to_device
from kdhpc.model.mesh import Mesh, unwatched
from kdhpc.model.packed import PackedModel
from kdhpc.model.self_check import AttentionCall, kernel_fault, typical_error, verify_model
from kdhpc.model.sizes import place_teacher, sizes_of
from kdhpc.model.structure import trained_values
from kdhpc.model.teacher import Teacher, product_fault
from kdhpc.patches.torch import generated_graphs, reset_compiler
from kdhpc.planning.selftest import workloads
from kdhpc.planning.selftest.workloads import CODER_480B, QWEN3_8B, QWEN3_600M, Bench, Figures, speeds, tokens_in
from kdhpc.spec.sections import Contents, LossTerm, StudentSettings, TeacherSettings, TrainSettings
from kdhpc.training import checkpoints
from kdhpc.training.arm import LOGS, ArmFolder
from kdhpc.training.budget import USABLE_SHARE, bytes_per_token, state_bytes
from kdhpc.training.losses import HeadLoss, Objective, Targets
from kdhpc.training.student import Student
from kdhpc.training.task import MicroBatch, Task
from kdhpc.training.trainer import Trainer

KERNELS = {"cudnn": "runs", "flash": "runs", "flex": "flex"}  # from a check's name to the packed model's
EPISODES, DECODED, LEAST_AGREEMENT = 16, 32, 0.9  # rounding sways a few draws, as the captured step reads more slots

TEACHER_LAYERS, FEW_LAYERS = 8, 4

TERMS = {"forward_kl": LossTerm(kind="forward_kl")}
MOST_GRAPHS = 8  # that a student may compile
TOP_K = 32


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
    plain = AttentionCall(heads, heads // 2, size, size, bench.dtype, None, False, Reach())
    softcap, reach = (2.0, Reach(window=300)) if name == "flex" else (None, Reach())
    calls = [plain, AttentionCall(4, 2, 64, 64, bench.dtype, softcap, True, reach)]
    return {"shapes": len(calls), "fault": kernel_fault(KERNELS[name], calls, bench.device, backward=True)}


def start_up(bench: Bench) -> Figures:
    """A student's own check of its kernels and compiled layers, which tells of what it gives up by falling back."""
    packed = PackedModel(bench.model(QWEN3_600M, layers=2), Mesh(device=bench.device))
    verify_model(packed)
    names = {"runs": "cuDNN attention" if bench.on_gpu else "fused CPU attention", "flex": "FlexAttention"}
    used = [names[kernel] for kernel in packed.method.kernels]
    return {"fast_paths": ", ".join([*used, "compiled layers"] if packed.method.compiled else used)}


@torch.no_grad()
def decoding(bench: Bench) -> Figures:
    """A CPU replays a trace, which like a CUDA graph repeats the same operations on the same memory."""
    if bench.on_gpu and "graphs" not in fast_paths(on_gpu=True):
        return {"skipped": "KDHPC_WITHOUT turns graphs off"}
    packed = PackedModel(bench.model(QWEN3_600M).requires_grad_(False), Mesh(device=bench.device)).eval()
    verify_model(packed, compile_layers=False)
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
    return figures | {
        "fault": "Replayed steps draw other tokens than eager ones." if agreement < LEAST_AGREEMENT else None
    }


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
    return figures | {"fault": None if right else "The sums are wrong."}


def dense(bench: Bench, precision: Literal["full", "fp8"]) -> Figures:
    may_lack_fp8 = bench.on_gpu and (torch.version.hip or torch.cuda.get_device_capability(bench.device) < (8, 9))
    if precision == "fp8" and may_lack_fp8 and product_fault(bench.device):
        return {"skipped": "this GPU has no fp8"}
    teacher, trees = _teacher(bench, QWEN3_8B, TEACHER_LAYERS, precision), bench.workload(shared=True)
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
def teach_speed(bench: Bench, shared: bool) -> Figures:
    trees = bench.workload(shared)
    ours = _teaching_seconds(bench, _teacher(bench, QWEN3_8B, TEACHER_LAYERS), trees)
    model, rows = bench.model(QWEN3_8B, TEACHER_LAYERS), workloads.rows_of(trees, bench.device)
    name = workloads.tune(model)
    return speeds(tokens_in(trees), ours, bench.seconds(lambda: [workloads.teach(model, *row) for row in rows]), name)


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
    return {
        "error": float(f"{error:.2g}"),
        "fault": "Its states differ from the plain forward pass's." if wrong else None,
    }


class _RandomStudent(Student):
    def __init__(self, network: Any, mesh: Mesh) -> None:
        torch.nn.Module.__init__(self)  # it has no folder to load from
        self.packed, self.dtype = PackedModel(network, mesh), network.dtype
        self.sizes, self.settings = self.packed.sizes, StudentSettings(model="random")


class _RandomTask(Task):
    """Distillation on `trees`, towards made-up top-k targets."""

    student: Student

    def __init__(self, network: Any, mesh: Mesh, trees: list[Tree]) -> None:
        torch.nn.Module.__init__(self)  # it has no arm
        self.student, self.ranks, self.trees = _RandomStudent(network, mesh), mesh, trees
        self.num_examples, self.typical_tokens = len(trees), len(trees[0])
        self.objective = Objective(TERMS, (0, 0), mesh.device)

    def micro_batches(self, ids: Sequence[int], step: int, max_tokens: int) -> list[MicroBatch]:
        trees = [self.trees[n] for n in ids]
        return [self._batch([trees[n] for n in group]) for group in self.student.packed.plan_step(trees, max_tokens)]

    def split(self, examples: list[Any], max_tokens: int) -> list[MicroBatch]:
        return [self._batch([examples[n] for n in group]) for group in self.student.packed.split(examples, max_tokens)]

    def idle(self, step: int) -> MicroBatch:
        return self._batch([])

    def _batch(self, trees: list[Tree]) -> MicroBatch:
        packed = self.student.packed
        pack = packed.pack(trees)
        return MicroBatch.of_pack(trees, pack, _targets_of(pack, packed.sizes.vocabulary), packed)

    def losses(self, batch: MicroBatch) -> dict[str, Tensor]:
        pack, targets = batch.inputs
        return self.objective(self.student.packed, pack, targets.to(self.ranks.device))


def _targets_of(pack: Pack, vocabulary: int) -> Targets:
    """Top-k targets that follow from each label alone, so that they are the same however conversations are packed."""
    labels = torch.from_numpy(pack.labels)
    ids = ((labels[:, None] + 61 * torch.arange(TOP_K)) % vocabulary).int()
    logprobs = torch.linspace(0, -8, TOP_K + 1).log_softmax(0).expand(len(labels), -1)
    return Targets(labels, {1.0: Sparse(ids, logprobs[:, :-1].contiguous(), logprobs[:, -1].contiguous())})


class _Trainer(Trainer):
    """An arm's trainer, which also compares the memory that its steps take with its budget."""

    task: _RandomTask

    def __init__(self, bench: Bench, zero: Any, trees: list[Tree], layers: int | None) -> None:
        task = _RandomTask(bench.model(QWEN3_600M, layers), bench.mesh, trees)
        settings = TrainSettings(zero=zero, dtype=bench.dtype_name, lr=1e-4)
        super().__init__(task, settings, bench.mesh, ArmFolder(bench.scratch))
        self._first_budget, self._largest = self.budget, 0

    def split(self, trees: list[Tree]) -> list[MicroBatch]:
        """All of `trees` for this rank, so that a rate is that of one device."""
        return self.task.split(trees, self.budget.tokens)

    def update(self, batches: list[MicroBatch]) -> list[float]:
        """Takes a step, and returns the loss and the gradient's norm."""
        self._largest = max(self._largest, *(batch.tokens for batch in batches))
        means, norm = self.train_step(batches, 1)
        return [means["loss"], norm]

    def memory(self) -> Figures:
        """A CPU's peak includes the libraries and earlier checks, so only a GPU's is judged."""
        task, budget, device = self.task, self.budget, self.task.ranks.device
        each = bytes_per_token(task.student.sizes, self.settings, task.runs_compiled, budget.checkpoints(self._largest))
        planned = state_bytes(task.student.sizes, self.settings, trained_values(task), task.ranks.size)
        planned, peak = planned + each * self._largest, peak_bytes(device)
        over = budget != self._first_budget or (device.type == "cuda" and peak > planned / USABLE_SHARE)
        figures = {"pack_tokens": self._largest, "peak_gb": round(peak / 1e9, 2), "budget_gb": round(planned / 1e9, 2)}
        return figures | {"fault": "It takes more memory than packs are sized by." if over else None}


@contextmanager
def _training(bench: Bench, zero: int, trees: list[Tree], layers: int | None = None) -> Iterator[_Trainer]:
    release_memory()
    if bench.on_gpu:
        torch.cuda.reset_peak_memory_stats(bench.device)
    trainer = _Trainer(bench, zero, trees, layers)
    yield trainer
    trainer.engine.close()
    vars(trainer).clear()  # the caller's name for it outlives the block
    ArmFolder(bench.scratch).budget.unlink(missing_ok=True)


def gradients(bench: Bench, name: str) -> Figures:
    """Of all weights, through compiled layers and loss. They may be twice as far from float32's as eager ones are."""
    if name == "cudnn" and not has_cudnn_attention(bench.device):
        return {"skipped": "this GPU has no cuDNN attention"}
    packed = PackedModel(bench.model(QWEN3_600M, FEW_LAYERS), Mesh(device=bench.device)).train()
    verify_model(packed)
    if KERNELS[name] not in packed.method.kernels:
        return {"fault": "The start-up check refused this kernel."}
    method = packed.method = replace(packed.method, kernels=(KERNELS[name],))
    pack = make_pack(bench.conversations(11, 4096, 3264, 0.2), 1 if name == "flex" else method.block, method.multiple)
    actual = _gradients(packed, HeadLoss(TERMS, bench.device), pack)

    plain_loss = HeadLoss(TERMS, bench.device, compiles=False)
    packed.method = replace(method, compiled=False, kernels=())
    packed.set_checkpointing(True)
    eager = _gradients(packed, plain_loss, pack)
    wide = PackedModel(copy.deepcopy(packed.model).float(), packed.mesh).train()
    wide.method = packed.method
    wide.set_checkpointing(True)
    exact = _gradients(wide, plain_loss, pack)

    errors = {key: (relative_error(actual[key], each), relative_error(eager[key], each)) for key, each in exact.items()}
    wrong = [key for key, (error, of_eager) in errors.items() if not error <= 2 * of_eager + 1e-3]
    worst, worst_eager = (float(f"{max(column):.2g}") for column in zip(*errors.values(), strict=True))
    figures = {"tokens": pack.real_nodes, "compiled": method.compiled, "error": worst, "eager_error": worst_eager}
    return figures | {"fault": f"The gradient of {wrong[0]} is off by {errors[wrong[0]][0]:.1e}." if wrong else None}


def _gradients(packed: PackedModel, loss: HeadLoss, pack: Pack) -> dict[str, Tensor]:
    targets = _targets_of(pack, packed.sizes.vocabulary).map(lambda tensor: to_device(tensor, packed.mesh.device))
    total, _ = packed.with_head(packed(pack).last, lambda last, head: loss(last, head, targets))
    names, weights = zip(*packed.model.named_parameters(), strict=True)
    return dict(zip(names, torch.autograd.grad(total / 64, weights), strict=True))  # float16 has to hold the sums


def steps(bench: Bench, zero: int) -> Figures:
    """A restored engine has to take the next two steps as the saved one did."""
    trees, arm = (
        bench.workload(shared=True, seed=bench.mesh.data_parallel.rank),
        ArmFolder(bench.scratch / f"arm-{zero}"),
    )
    uneven = [*bench.conversations(40, 64, 96, 0.3), *bench.conversations(1, 0, 9000, 0.4)]
    reset_compiler()  # so that this student's graphs are counted
    before = generated_graphs()
    with _training(bench, zero, trees) as trainer:
        batches = trainer.split(trees)
        trainer.update(batches)
        graphs = generated_graphs() - before
        trainer.evaluate(trainer.split(uneven))
        trainer.update(trainer.split(uneven[:-1]))
        trainer.update([*trainer.split(uneven[-1:]), trainer.task.idle(0)])
        rate = tokens_in(trees) / bench.seconds(lambda: trainer.update(batches))
        late, memory = generated_graphs() - before - graphs, trainer.memory()
        arm.path.mkdir(exist_ok=True)
        for log in LOGS:
            (arm.path / log).touch()
        with unwatched():
            checkpoints.save(arm, 1, trainer.engine)
        expected = torch.tensor([trainer.update(batches) for _ in range(2)])
    with _training(bench, zero, trees) as trainer:
        with unwatched():
            checkpoints.restore(arm.checkpoint(1), trainer.engine)
        restored = torch.tensor([trainer.update(batches) for _ in range(2)])
    shutil.rmtree(arm.path, ignore_errors=True)

    difference = (restored / expected - 1).abs().max().item()  # a GPU's atomic sums do not repeat to the bit
    faults = [memory.pop("fault")]
    if not difference <= (5e-3 if bench.on_gpu else 0):
        faults.append("The restored run goes on differently.")
    if graphs > MOST_GRAPHS or late:
        faults.append(f"It should compile at most {MOST_GRAPHS} graphs, and none after a step.")
    figures = {"tokens_per_second": round(rate), **memory, "graphs": graphs, "graphs_after_first_step": late}
    return figures | {"restored_difference": float(f"{difference:.2g}"), "fault": " ".join(filter(None, faults))}


def train_speed(bench: Bench, shared: bool) -> Figures:
    """On each device. With several, kdhpc's steps also add up the ranks' gradients, and the baseline's do not."""
    trees = bench.workload(shared, seed=bench.mesh.data_parallel.rank)
    with _training(bench, 1, trees) as trainer:
        batches = trainer.split(trees)
        ours = bench.seconds(lambda: trainer.update(batches))
    release_memory()
    model, rows = bench.model(QWEN3_600M).train(), workloads.rows_of(trees, bench.device)
    name, loss = workloads.tune(model), workloads.CachedLoss(model)
    if bench.on_gpu and not shared and torch.cuda.get_device_properties(bench.device).total_memory < 70e9:
        model.gradient_checkpointing_enable()
    adam = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    return speeds(tokens_in(trees), ours, bench.seconds(lambda: workloads.step(model, adam, loss, rows)), name)


def long_row(bench: Bench) -> Figures:
    trees = bench.conversations(1, 0, 131072, 0.4)
    with _training(bench, 2, trees) as trainer:
        batches, found = trainer.split(trees), []
        seconds = bench.seconds(lambda: found.extend(trainer.update(batches)))
        figures = {"tokens": len(trees[0]), "tokens_per_second": round(len(trees[0]) / seconds), **trainer.memory()}
    return figures if all(map(math.isfinite, found)) else figures | {"fault": "Its loss or gradient is not finite."}


def same_losses(bench: Bench) -> Figures:
    """Three steps on the same conversations. One rank leaves its results, and two are compared with them."""
    mesh, trees, file = bench.mesh, bench.conversations(8, 1024, 1024, 0.3), bench.scratch / "losses.json"
    if mesh.size > 1 and not file.exists():
        return {"skipped": "there are no losses of one rank to compare with"}
    with _training(bench, 2, trees, FEW_LAYERS) as trainer:
        batches = trainer.task.micro_batches(range(len(trees)), 1, trainer.budget.tokens)
        found = torch.tensor([trainer.update(batches) for _ in range(3)])
    figures = {"losses": [round(loss, 5) for loss in found[:, 0].tolist()]}
    if mesh.size == 1:
        write_json(file, found.tolist())
        return figures | {"fault": None if found[-1, 0] < found[0, 0] else "The loss does not fall."}
    difference = (found / torch.tensor(read_json(file)) - 1).abs().max().item()
    wrong = not difference <= 2 * torch.finfo(bench.dtype).eps + 1e-4
    return figures | {
        "difference": float(f"{difference:.2g}"),
        "fault": "They differ from one rank's." if wrong else None,
    }

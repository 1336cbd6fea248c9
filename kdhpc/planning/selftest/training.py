"""Checks of training: compiled gradients, steps under ZeRO with a checkpoint, speed, a long row, and two ranks."""

import copy
import math
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kdhpc.data.tree import Pack, Tree, make_pack
from kdhpc.files import read_json, write_json
from kdhpc.model.compiling import generated_graphs, relative_error
from kdhpc.model.kernels import has_cudnn_attention
from kdhpc.model.memory import peak_bytes, release_memory, to_device
from kdhpc.model.mesh import Mesh
from kdhpc.model.packed import PackedModel
from kdhpc.model.structure import trained_values
from kdhpc.model.watchdog import patient
from kdhpc.planning.selftest import workloads
from kdhpc.planning.selftest.inference import KERNELS
from kdhpc.planning.selftest.workloads import QWEN3_600M, Bench, Figures, speeds, tokens_in
from kdhpc.spec.sections import LossTerm, StudentSettings, TrainSettings
from kdhpc.training import checkpoints
from kdhpc.training.arm import LOGS, ArmFolder
from kdhpc.training.budget import USABLE_SHARE, bytes_per_token, state_bytes
from kdhpc.training.engine import Engine
from kdhpc.training.losses import HeadLoss, Objective, SparseTargets, Targets
from kdhpc.training.student import Student
from kdhpc.training.task import MicroBatch, Task
from kdhpc.training.trainer import Stepper

TERMS = {"forward_kl": LossTerm(kind="forward_kl")}
MOST_GRAPHS, ENTRIES, FEW_LAYERS = 8, 32, 4


def _targets_of(pack: Pack, vocabulary: int) -> Targets:
    """Top-k targets that follow from each label alone, so that they are the same however conversations are packed."""
    labels = torch.from_numpy(pack.labels)
    ids = ((labels[:, None] + 61 * torch.arange(ENTRIES)) % vocabulary).int()
    logprobs = torch.linspace(0, -8, ENTRIES + 1).log_softmax(0).expand(len(labels), -1)
    return Targets(labels, {1.0: SparseTargets(ids, logprobs[:, :-1].contiguous(), logprobs[:, -1].contiguous())})


class _RandomStudent(Student):
    def __init__(self, network: Any, mesh: Mesh) -> None:
        torch.nn.Module.__init__(self)  # it has no folder to load from
        self.packed, self.dtype = PackedModel(network, mesh), network.dtype
        self.sizes, self.settings = self.packed.sizes, StudentSettings(model="random")


class _RandomTask(Task):
    """Distillation from a cache, on conversations that are handed to it."""

    def __init__(self, network: Any, mesh: Mesh, typical_tokens: int) -> None:
        super().__init__()
        self.student, self.mesh, self.typical_tokens = _RandomStudent(network, mesh), mesh, typical_tokens
        self.objective = Objective(TERMS, (0, 0), mesh.device)

    def share(self, step: int, numbers: Sequence[int]) -> list[Any]:
        return []

    def held_out(self, step: int) -> list[Any]:
        return []

    def split(self, examples: list[Any], tokens: int) -> list[MicroBatch]:
        return [self._work([examples[n] for n in group]) for group in self.student.packed.split(examples, tokens)]

    def idle(self) -> MicroBatch:
        return self._work([])

    def _work(self, trees: list[Tree]) -> MicroBatch:
        packed = self.student.packed
        pack = packed.pack(trees)
        return MicroBatch.of_pack(trees, pack, _targets_of(pack, packed.sizes.vocabulary), packed)

    def losses(self, work: MicroBatch) -> dict[str, Tensor]:
        pack, targets = work.inputs
        return self.objective(self.student.packed, pack, targets.to(self.mesh.device))


class _Trainer:
    """The engine and the stepper of a real arm, with the budget that a real arm would get."""

    def __init__(self, bench: Bench, zero: Any, typical_tokens: int, layers: int | None) -> None:
        self.task = _RandomTask(bench.model(QWEN3_600M, layers), bench.mesh, typical_tokens)
        self.settings = TrainSettings(zero=zero, dtype=bench.dtype_name, lr=1e-4)
        self.engine = Engine(self.task, self.settings, bench.mesh)
        with torch.no_grad():
            self.engine(self.task.verify)
        self.stepper = Stepper(self.engine, bench.scratch / "budget.json")
        self._first_budget, self._largest = self.stepper.budget, 0

    def step(self, works: list[MicroBatch]) -> list[float]:
        """The loss, and the gradient's norm."""
        self._largest = max(self._largest, *(work.tokens for work in works))
        while True:
            means, may_scale_down = self.stepper.run(works, learn=True), self.engine.can_scale_down
            if math.isfinite(norm := self.engine.step(1)) or not may_scale_down:
                assert means is not None
                return [means["loss"], norm]

    def memory(self) -> Figures:
        """A CPU's peak includes the libraries and earlier checks, so only a GPU's is judged."""
        task, budget, device = self.task, self.stepper.budget, self.task.ranks.device
        each = bytes_per_token(task.student.sizes, self.settings, task.runs_compiled, budget.checkpoints(self._largest))
        planned = state_bytes(task.student.sizes, self.settings, trained_values(task), task.ranks.size)
        planned, peak = planned + each * self._largest, peak_bytes(device)
        over = budget != self._first_budget or (device.type == "cuda" and peak > planned / USABLE_SHARE)
        figures = {"pack_tokens": self._largest, "peak_gb": round(peak / 1e9, 2), "budget_gb": round(planned / 1e9, 2)}
        return figures | {"fault": over and "It takes more memory than packs are sized by."}


@contextmanager
def _training(bench: Bench, zero: int, trees: list[Tree], layers: int | None = None) -> Iterator[_Trainer]:
    release_memory()
    if bench.on_gpu:
        torch.cuda.reset_peak_memory_stats(bench.device)
    trainer = _Trainer(bench, zero, len(trees[0]), layers)
    yield trainer
    trainer.engine.close()
    vars(trainer).clear()  # the caller's name for it outlives the block
    (bench.scratch / "budget.json").unlink(missing_ok=True)


def _gradients(packed: PackedModel, loss: HeadLoss, pack: Pack) -> dict[str, Tensor]:
    targets = _targets_of(pack, packed.sizes.vocabulary).map(lambda tensor: to_device(tensor, packed.mesh.device))
    total, _ = packed.with_head(packed(pack).last, lambda last, head: loss(last, head, targets))
    names, weights = zip(*packed.model.named_parameters(), strict=True)
    return dict(zip(names, torch.autograd.grad(total / 64, weights), strict=True))  # float16 has to hold the sums


def gradients(bench: Bench, name: str) -> Figures:
    """Of all weights, through compiled layers and loss. They may be twice as far from float32's as eager ones are."""
    if name == "cudnn" and not has_cudnn_attention(bench.device):
        return {"skipped": "this GPU has no cuDNN attention"}
    packed = PackedModel(bench.model(QWEN3_600M, FEW_LAYERS), Mesh(device=bench.device)).train()
    packed.verify()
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
    return figures | {"fault": wrong and f"The gradient of {wrong[0]} is off by {errors[wrong[0]][0]:.1e}."}


def steps(bench: Bench, zero: int) -> Figures:
    """A restored engine has to take the next two steps as the saved one did."""
    trees, arm = bench.workload(shared=True, seed=bench.mesh.rank), ArmFolder(bench.scratch / f"arm-{zero}")
    uneven = [*bench.conversations(40, 64, 96, 0.3), *bench.conversations(1, 0, 9000, 0.4)]
    torch._dynamo.reset()  # so that this student's graphs are counted
    before = generated_graphs()
    with _training(bench, zero, trees) as trainer:
        works = trainer.stepper.split(trees)
        trainer.step(works)
        graphs = generated_graphs() - before
        trainer.stepper.evaluate(uneven)
        trainer.step(trainer.stepper.split(uneven[:-1]))
        trainer.step([*trainer.stepper.split(uneven[-1:]), trainer.task.idle()])
        rate = tokens_in(trees) / bench.seconds(lambda: trainer.step(works))
        late, memory = generated_graphs() - before - graphs, trainer.memory()
        arm.path.mkdir(exist_ok=True)
        for log in LOGS:
            (arm.path / log).touch()
        with patient():
            checkpoints.save(arm, 1, trainer.engine, bench.mesh)
        expected = torch.tensor([trainer.step(works) for _ in range(2)])
    with _training(bench, zero, trees) as trainer:
        with patient():
            checkpoints.restore(arm.checkpoint(1), trainer.engine)
        restored = torch.tensor([trainer.step(works) for _ in range(2)])
    shutil.rmtree(arm.path, ignore_errors=True)

    difference = (restored / expected - 1).abs().max().item()  # a GPU's atomic sums do not repeat to the bit
    faults = [
        memory.pop("fault"),
        not difference <= (5e-3 if bench.on_gpu else 0) and "The restored run goes on differently.",
        (graphs > MOST_GRAPHS or late) and f"It should compile at most {MOST_GRAPHS} graphs, and none after a step.",
    ]
    figures = {"tokens_per_second": round(rate), **memory, "graphs": graphs, "graphs_after_first_step": late}
    return figures | {
        "restored_difference": float(f"{difference:.2g}"),
        "fault": " ".join(each for each in faults if each),
    }


def speed(bench: Bench, shared: bool) -> Figures:
    """On each device. With several, kdhpc's steps also add up the ranks' gradients, and the baseline's do not."""
    trees = bench.workload(shared, seed=bench.mesh.rank)
    with _training(bench, 1, trees) as trainer:
        works = trainer.stepper.split(trees)
        ours = bench.seconds(lambda: trainer.step(works))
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
        works, found = trainer.stepper.split(trees), []
        seconds = bench.seconds(lambda: found.extend(trainer.step(works)))
        figures = {"tokens": len(trees[0]), "tokens_per_second": round(len(trees[0]) / seconds), **trainer.memory()}
    return figures if all(map(math.isfinite, found)) else figures | {"fault": "Its loss or gradient is not finite."}


def same_losses(bench: Bench) -> Figures:
    """Three steps on the same conversations. One rank leaves its results, and two are compared with them."""
    mesh, trees, file = bench.mesh, bench.conversations(8, 1024, 1024, 0.3), bench.scratch / "losses.json"
    if mesh.size > 1 and not file.exists():
        return {"skipped": "there are no losses of one rank to compare with"}
    with _training(bench, 2, trees, FEW_LAYERS) as trainer:
        works = trainer.stepper.split(trees[mesh.rank :: mesh.size])
        found = torch.tensor([trainer.step(works) for _ in range(3)])
    figures = {"losses": [round(loss, 5) for loss in found[:, 0].tolist()]}
    if mesh.size == 1:
        write_json(file, found.tolist())
        return figures | {"fault": not found[-1, 0] < found[0, 0] and "The loss does not fall."}
    difference = (found / torch.tensor(read_json(file)) - 1).abs().max().item()
    wrong = not difference <= 2 * torch.finfo(bench.dtype).eps + 1e-4
    return figures | {"difference": float(f"{difference:.2g}"), "fault": wrong and "They differ from one rank's."}

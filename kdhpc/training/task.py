"""What the training loop asks of a task."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from kdhpc.data.packing import Pack
from kdhpc.model.mesh import Mesh
from kdhpc.model.packed import PackedModel
from kdhpc.training.budget import LARGEST_PACK
from kdhpc.training.losses import Targets
from kdhpc.training.student import Student


@dataclass
class MicroBatch:
    """One micro-batch."""

    examples: list[Any]  # so that it can be split again, should it not fit
    tokens: int  # what it costs in memory
    count: int  # its targets or decisions: a step's loss is divided by their number
    inputs: Any  # whatever the task's `losses` reads
    cost: float = 0  # in time; ranks take their dearest first

    @classmethod
    def of_pack(cls, examples: list[Any], pack: Pack, targets: Targets, student: PackedModel) -> "MicroBatch":
        """Its inputs are the pack and the targets, still on the host."""
        count = len(pack.labels)
        return cls(examples, pack.real_nodes, count, (pack, targets), student.sizes.cost.of_nodes(pack.depth, count))


class Task(torch.nn.Module, ABC):
    """The module that DeepSpeed trains. Parameters outside `student.network` learn at `train.new_lr`.

    It is built as `Task(setup, ranks)` on every rank, and every method is called equally often on every rank.
    """

    student: Student
    ranks: Mesh
    training_examples: int  # how many there are
    typical_tokens: int  # the size of a median example
    # If so, `share` and `split` read no weights and enter no collective, and run ahead in a thread.
    # If not, `share` and `held_out` run without gradients inside the engine's forward pass.
    looks_ahead = True
    losses_communicate = False  # whether `losses` enters collectives of its own
    step = 0  # the one that is being trained
    pack_tokens = LARGEST_PACK  # the budget as `share` may reckon with it: the same on every rank
    reserved_bytes = 0  # device memory that the task holds beside the student

    @abstractmethod
    def share(self, step: int, numbers: Sequence[int]) -> list[Any]:
        """This rank's examples, out of the training examples with these numbers."""

    @abstractmethod
    def held_out(self, step: int) -> list[Any]:
        """This rank's examples for an evaluation."""

    @abstractmethod
    def split(self, examples: list[Any], tokens: int) -> list[MicroBatch]:
        """Micro-batches of at most `tokens`, but for a lone example that is longer."""

    @abstractmethod
    def idle(self) -> MicroBatch:
        """The smallest micro-batch that uses every parameter. It is given no weight."""

    @abstractmethod
    def losses(self, work: MicroBatch) -> dict[str, torch.Tensor]:
        """Sums over the micro-batch's targets: `loss`, which is minimised, and any terms to log."""

    def verify(self) -> None:
        """Start-up checks, once DeepSpeed holds the weights."""
        self.student.packed.verify()

    @property
    def runs_compiled(self) -> bool:
        """Whether `losses` goes through compiled layers, which keep less for the backward pass."""
        return self.student.packed.method.compiled

    def tokens_in(self, examples: list[Any]) -> int:
        """For tokens a second. Work that packing saves counts as speed."""
        return sum(len(example) for example in examples)

    def step_metrics(self) -> dict[str, float]:
        """More for the line of the step or evaluation that just ended."""
        return {}

    def save(self, folder: Path, weights: dict[str, torch.Tensor]) -> None:
        """Called on the first rank alone, with all trained parameters by name."""
        prefix = next(name for name, module in self.named_modules() if module is self.student.network) + "."
        self.student.save(
            folder, {name.removeprefix(prefix): w for name, w in weights.items() if name.startswith(prefix)}
        )

    def forward(self, function: Callable[[], Any]) -> Any:
        """Whatever uses the weights goes through the engine's forward pass, where ZeRO-3 gathers them."""
        return function()

"""An arm's losses. The head runs in chunks, and each chunk's gradient is taken while its logits exist."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from kdhpc.errors import KdhpcError
from kdhpc.model.compiling import Compiler
from kdhpc.model.head import Head, chunk_rows
from kdhpc.plugins import load_plugin
from kdhpc.spec.losses import LossTerm
from kdhpc.training.divergence import divergence
from kdhpc.training.targets import Chunk, Targets

HIDDEN_ROWS = 8192  # states compared at a time


def cross_entropy(chunk: Chunk, term: LossTerm | None = None) -> torch.Tensor:
    return torch.nn.functional.cross_entropy(chunk.logits, chunk.labels, reduction="none")


def _distribution_loss(chunk: Chunk, term: LossTerm) -> torch.Tensor:
    return divergence(term.kind, *chunk.outcomes(term.temperature, term.exact), term.beta)


def _plugin_loss(function: Callable[..., torch.Tensor], chunk: Chunk, term: LossTerm) -> torch.Tensor:
    values = function(chunk, term)
    if not isinstance(values, torch.Tensor) or values.shape != chunk.labels.shape:
        raise KdhpcError(f"The loss '{term.kind}' must return a tensor with one value for each row of its chunk.")
    return values


def chunks_of(hidden: torch.Tensor, head: Head, targets: Targets) -> Iterator[tuple[slice, Targets]]:
    """Even chunks, as a last one of a few rows would still pay for reading the whole head."""
    count = -(-len(hidden) // chunk_rows(len(head.weight), hidden.device))
    for index in range(count):
        rows = slice(index * len(hidden) // count, (index + 1) * len(hidden) // count)
        yield rows, targets.map(lambda tensor: tensor[rows])  # noqa: B023 (called at once)


class _Known(torch.autograd.Function):
    """A value whose gradients with respect to `inputs` are already computed."""

    @staticmethod
    def forward(ctx: Any, value: torch.Tensor, gradients: list[torch.Tensor], *inputs: torch.Tensor) -> torch.Tensor:
        ctx.gradients, ctx.dtypes = gradients, [tensor.dtype for tensor in inputs]
        return value.clone()

    @staticmethod
    def backward(ctx: Any, outer: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return None, None, *(g.mul_(outer).to(dtype) for g, dtype in zip(gradients, ctx.dtypes, strict=True))


class HeadLoss:
    """The terms that read the student's logits."""

    def __init__(self, terms: dict[str, LossTerm], device: torch.device) -> None:
        self.terms = {name: term for name, term in terms.items() if term.kind != "hidden"}
        self._functions = [
            partial(_plugin_loss, load_plugin(term.kind))
            if term.is_plugin
            else (cross_entropy if term.kind == "ce" else _distribution_loss)
            for term in self.terms.values()
        ]
        fused = device.type == "cuda" and not any(term.is_plugin for term in terms.values())
        self._of_chunk = Compiler("Losses").fastest(self._sums) if fused else self._sums

    def _sums(
        self, hidden: torch.Tensor, head: Head, targets: Targets, teacher_head: Head | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        chunk = Chunk(head.logits(hidden), targets, teacher_head)
        terms = list(self.terms.values())
        sums = [f(chunk, term).sum() * term.temperature**2 for f, term in zip(self._functions, terms, strict=True)]
        weighted = [term.weight * value for term, value in zip(terms, sums, strict=True) if term.weight]
        return torch.stack(weighted or [sums[0] * 0]).sum(), torch.stack(sums).detach()

    def __call__(
        self, hidden: torch.Tensor, head: Head, targets: Targets, teacher_head: Head | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The weighted sum over all targets, and each term's own sum, which has no gradient."""
        learns = torch.is_grad_enabled()
        trained = {name: p for name in ("weight", "bias") if (p := getattr(head, name)) is not None and p.requires_grad}
        leaves = {name: p.detach().requires_grad_() for name, p in trained.items() if learns}
        head = replace(head, **leaves)
        gradients = [torch.zeros_like(tensor, dtype=torch.float32) for tensor in (hidden, *leaves.values()) if learns]
        total = torch.zeros((), device=hidden.device)
        sums = torch.zeros(len(self.terms), device=hidden.device)
        for rows, some in chunks_of(hidden, head, targets):
            states = hidden[rows].detach().requires_grad_(learns)
            value, terms = self._of_chunk(states, head, some, teacher_head)
            total += value.detach()
            sums += terms
            if learns:
                found = torch.autograd.grad(value, [states, *leaves.values()])
                for running, gradient in zip([gradients[0][rows], *gradients[1:]], found, strict=True):
                    running += gradient
                del found, gradient
        return _Known.apply(total, gradients, hidden, *trained.values()) if learns else total, sums


class HiddenLoss(torch.nn.Module):
    """The distance between student and teacher layers: a mean over features and over the pairs of layers."""

    def __init__(self, term: LossTerm, student_width: int, teacher_width: int) -> None:
        super().__init__()
        self.term = term
        self.projections = torch.nn.ModuleList(
            torch.nn.Identity()
            if student_width == teacher_width
            else torch.nn.Linear(student_width, teacher_width, bias=False)
            for _ in term.layers
        )

    def _distance(self, ours: torch.Tensor, theirs: torch.Tensor) -> torch.Tensor:
        ours, theirs = ours.float(), theirs.float()
        if self.term.distance == "cosine":
            return 1 - torch.nn.functional.cosine_similarity(ours, theirs, dim=-1)
        gap = ours - theirs
        return (gap.abs() if self.term.distance == "l1" else gap.square()).mean(-1)

    def forward(
        self, student: dict[int, torch.Tensor], teacher: dict[int, torch.Tensor], weights: torch.Tensor | float = 1.0
    ) -> torch.Tensor:
        """The weighted sum over rows."""
        sums = []
        for projection, (ours, theirs) in zip(self.projections, self.term.layers.items(), strict=True):
            pieces = zip(projection(student[ours]).split(HIDDEN_ROWS), teacher[theirs].split(HIDDEN_ROWS), strict=True)
            sums += [torch.utils.checkpoint.checkpoint(self._distance, *pair, use_reentrant=False) for pair in pieces]
        return (torch.cat(sums).view(len(self.projections), -1).mean(0) * weights).sum()

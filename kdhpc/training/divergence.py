"""Divergences between teacher and student over the same outcomes, in float32, with their gradients in closed form."""

from typing import Any

import torch

from kdhpc.model.exponentials import exp, log_mass, weights

# Stands for log 0. Its exponential is exactly 0, and 0 times it is no NaN.
LOG_ZERO = -1e4


def _value_and_gradient(
    kind: str, logits: torch.Tensor, teacher: torch.Tensor, beta: float
) -> tuple[torch.Tensor, torch.Tensor]:
    student = logits.log_softmax(-1)
    q = exp(student)
    if kind == "forward_kl":
        p = exp(teacher)
        return student.sub_(teacher).mul_(p).sum(-1).neg(), q.sub_(p)
    if kind == "reverse_kl":
        gap, weight, other = student.sub_(teacher), 1.0, 0.0
    else:
        p = exp(teacher)
        mixture = torch.lerp(q, p, beta).clamp_(min=torch.finfo(p.dtype).tiny).log_()
        gap, weight = student.sub_(mixture), 1 - beta
        other = -beta * mixture.sub_(teacher).mul_(p).sum(-1)  # type: ignore[assignment]
    # Both are weight * KL(student || reference), and the reference's own dependence on the student cancels.
    weighted = gap.mul_(q)
    value = weighted.sum(-1)
    gradient = weighted.addcmul_(q, -value[:, None])
    return weight * value + other, gradient if weight == 1 else gradient.mul_(weight)


class _Divergence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: torch.Tensor, teacher: torch.Tensor, kind: str, beta: float) -> torch.Tensor:
        value, gradient = _value_and_gradient(kind, logits, teacher, beta)
        ctx.save_for_backward(gradient)
        return value

    @staticmethod
    def backward(ctx: Any, outer: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        return ctx.saved_tensors[0] * outer[:, None], None, None, None


def divergence(kind: str, logits: torch.Tensor, teacher: torch.Tensor, beta: float = 0.5) -> torch.Tensor:
    """[rows], from the student's logits and the teacher's log-probabilities, both finite and [rows, outcomes]."""
    return _Divergence.apply(logits, teacher, kind, beta)


class _Coarsen(torch.autograd.Function):
    """Autograd would hold three more float32 arrays of the logits' size."""

    @staticmethod
    def forward(ctx: Any, logits: torch.Tensor, ids: torch.Tensor, temperature: float) -> torch.Tensor:
        others = logits.scatter(1, ids, -torch.inf)
        rest = log_mass(others, 0, temperature).clamp(min=LOG_ZERO)
        ctx.save_for_backward(others, ids, rest)
        ctx.temperature = temperature
        return torch.cat([logits.gather(1, ids).float() / temperature, rest], 1)

    @staticmethod
    def backward(ctx: Any, outer: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        (others, ids, rest), outer = ctx.saved_tensors, outer / ctx.temperature
        gradient = weights(others, rest * ctx.temperature, ctx.temperature).mul_(outer[:, -1:]).to(others.dtype)
        return gradient.scatter_add_(1, ids, outer[:, :-1].to(others.dtype)), None, None


def coarsen(logits: torch.Tensor, ids: torch.Tensor, used: torch.Tensor, temperature: float) -> torch.Tensor:
    """[rows, K + 1] in float32, at this temperature: the logits of the tokens `ids`, and one for all others together.

    The last is summed from those tokens, because one minus the others' mass has no digits left when it is small.
    """
    coarse = _Coarsen.apply(logits, torch.where(used, ids, ids[:, :1]), temperature)
    return coarse.masked_fill(torch.nn.functional.pad(~used, (0, 1)), LOG_ZERO)

"""Divergences between teacher and student over the same outcomes, in float32, with their gradients in closed form."""

import math
from typing import Any

import torch

# Stands for log 0. Its exponential is exactly 0, and 0 times it is no NaN.
LOG_ZERO = -1e4


def _value_and_gradient(
    kind: str, logits: torch.Tensor, teacher: torch.Tensor, beta: float
) -> tuple[torch.Tensor, torch.Tensor]:
    student = logits.log_softmax(-1)
    if kind == "forward_kl":
        p, gap = teacher.exp(), teacher - student
        return gap.mul_(p).sum(-1), student.exp_().sub_(p)
    if kind == "reverse_kl":
        gap, weight, other = student - teacher, 1.0, 0.0
    else:
        mixture = torch.logaddexp(teacher + math.log(beta), student + math.log1p(-beta))
        other = beta * (teacher - mixture).mul_(teacher.exp()).sum(-1)  # type: ignore[assignment]
        gap, weight = mixture.neg_().add_(student), 1 - beta
    # Both are weight * KL(student || reference), and the reference's own dependence on the student cancels.
    q = student.exp_()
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


def coarsen(logits: torch.Tensor, ids: torch.Tensor, used: torch.Tensor) -> torch.Tensor:
    """[rows, K + 1]: the logits of the tokens `ids`, and one for all other tokens together.

    The last is summed from those tokens, because one minus the others' mass has no digits left when it is small.
    """
    ids = torch.where(used, ids, ids[:, :1])
    rest = logits.scatter(1, ids, LOG_ZERO).logsumexp(-1, keepdim=True)
    return torch.cat([logits.gather(1, ids).masked_fill(~used, LOG_ZERO), rest], 1)

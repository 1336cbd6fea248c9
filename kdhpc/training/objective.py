"""From a pack and its targets to the student's summed losses."""

import torch

from kdhpc.data.packs import Pack
from kdhpc.model.head import Head
from kdhpc.model.packed import PackedModel
from kdhpc.spec.losses import LossTerm
from kdhpc.training.hidden_loss import HiddenLoss
from kdhpc.training.losses import HeadLoss
from kdhpc.training.targets import Targets


class Objective(torch.nn.Module):
    def __init__(self, terms: dict[str, LossTerm], widths: tuple[int, int], device: torch.device) -> None:
        """`widths` are the student's and the teacher's."""
        super().__init__()
        self._head = HeadLoss(terms, device)
        self._hidden_terms = {name: term for name, term in terms.items() if term.kind == "hidden"}
        self.hidden = torch.nn.ModuleList(HiddenLoss(term, *widths) for term in self._hidden_terms.values())
        self._layers = sorted({layer for term in terms.values() for layer in term.layers})

    def forward(
        self, student: PackedModel, pack: Pack, targets: Targets, teacher_head: Head | None = None
    ) -> dict[str, torch.Tensor]:
        states = student(pack, layers=self._layers)
        total, sums = states.last.sum() * 0.0, {}  # layers past the last one compared must still get a gradient
        if self._head.terms:
            total, each = student.with_head(
                states.last, lambda last, head: self._head(last, head, targets, teacher_head)
            )
            sums = dict(zip(self._head.terms, each, strict=True))
        for (name, term), loss in zip(self._hidden_terms.items(), self.hidden, strict=True):
            value = loss(states.layers, targets.layers)
            total, sums[name] = total + term.weight * value, value.detach()
        if student.layers.routers and student.training:  # a mean over the pack, which its targets weigh
            router = states.router_loss * len(targets.labels)
            total, sums["router"] = total + router, router.detach()
        return {"loss": total, **sums}

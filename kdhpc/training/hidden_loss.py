"""The loss between a student's layers and its teacher's."""

import torch
import torch.utils.checkpoint

from kdhpc.spec.losses import LossTerm

HIDDEN_ROWS = 8192  # states compared at a time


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

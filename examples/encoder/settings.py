"""The encoder's settings, and what it needs. Login nodes import this module, so it loads no torch."""

from collections.abc import Callable

from pydantic import Field

from kdhpc.spec.arm import Arm, Needs, TaskSettings


class EncoderSettings(TaskSettings):
    """The arm's `options`."""

    takes = ("train",)  # of the job's sections; it has no `student`

    layer: int = Field(ge=-1)
    """The teacher's layer whose states it learns. -1 is the embeddings."""
    width: int = Field(256, gt=0)
    """The size of a token's embedding."""

    def needs(self, arm: Arm) -> Needs:
        return Needs(layers=(self.layer,), answers=True)

    def evaluations(self) -> list[str]:
        return ["examples.encoder.evaluation:EncoderEvaluation"]

    def check_arm(self, arm: Arm) -> None:
        if arm.loss:
            raise ValueError("the encoder has one loss, the cosine distance. Remove 'loss'.")

    def for_rehearsal(self, teacher_layer: Callable[[int], int]) -> dict[str, int]:
        """A rehearsal's tiny teacher has fewer layers."""
        return {"layer": teacher_layer(self.layer)}

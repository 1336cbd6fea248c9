"""The `think` and `decision` sections of an arm in a job with `task: decision`."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator

from kdhpc.spec.settings import Settings

MOST_PASSES = 64
PassCounts = Annotated[
    tuple[Annotated[int, Field(ge=1, le=MOST_PASSES)], ...],
    BeforeValidator(lambda value: [value] if isinstance(value, int) else value),
]


class ThinkSettings(Settings):
    """Latent thinking: extra positions before the answer slots, and several passes."""

    slots: int = Field(4, ge=0, le=1024)
    """How many think slots. With 0, only the answer slots get feedback."""
    passes: PassCounts = Field((1, 2, 3, 4), min_length=1)
    """Each step draws its number of passes, K, from these. The largest gives the arm's answers."""
    eval_passes: PassCounts = ()
    """More values of K for the report, beside 1 and `passes`. Changing them trains nothing again."""
    feedback: Literal["hidden", "soft"] = "hidden"
    """What a slot gets from the pass before: its last hidden state, or its probability-weighted token embedding."""
    gate: float | Literal["learnt"] = "learnt"
    """The factor on the feedback: learnt from 0, or a fixed number."""

    @field_validator("gate", mode="before")
    @classmethod
    def _learnt_or_number(cls, value: Any) -> Any:
        if value != "learnt" and type(value) not in (int, float):
            raise ValueError(f"must be 'learnt' or a number, not {value!r}.")
        return value


class DecisionSettings(Settings):
    """How options are read out and scored."""

    rps: float = Field(0.25, ge=0)
    """The weight of the ranked probability score within `ce`, for score questions."""
    residual_head: bool = False
    """Add a linear read-out of each answer slot's state to its logit. It starts at zero."""

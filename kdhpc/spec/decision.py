"""The `think` and `decision` sections of an arm in a job with `task: decision`."""

from pydantic import Field

from kdhpc.spec.base import Settings


class ThinkSettings(Settings):
    """Latent thinking: extra positions before the answer slots, and several passes."""

    slots: int = Field(4, gt=0)
    """How many positions."""


class DecisionSettings(Settings):
    """How options are read out and scored."""

    rps: float = Field(0.25, ge=0)
    """The weight of the ranked probability score, for ordinal questions."""

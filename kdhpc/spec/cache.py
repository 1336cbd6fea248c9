"""The `cache` section of a job file."""

from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, field_validator

from kdhpc.spec.base import Settings


class Contents(Settings):
    """What is stored for each conversation."""

    top_k: int = Field(128, gt=0, le=32767)
    """The most entries for one supervised token."""
    min_p: float = Field(1e-4, ge=0, lt=1)
    """Entries below this probability go to the tail. The likeliest is always kept."""
    temperatures: tuple[PositiveFloat, ...] = (1.0,)
    """Temperatures at which entries and tail are exact. 1 and the arms' own are added."""
    last_hidden: bool = False
    """Store the last hidden state and the head, which give the exact distribution."""
    layers: tuple[Annotated[int, Field(ge=-1)], ...] = ()
    """Store these decoder layers' outputs, counted from 0; -1 is the embeddings."""
    positions: Literal["supervised", "all"] = "supervised"
    """Store states where a supervised token is predicted, or at every token."""
    layer_dtype: Literal["bfloat16", "int8"] = "bfloat16"
    """The type of the layers' states. The last hidden state always keeps the teacher's type."""

    @field_validator("temperatures")
    @classmethod
    def _with_one(cls, temperatures: tuple[float, ...]) -> tuple[float, ...]:
        return tuple(sorted({1.0, *temperatures}))  # evaluation reads it

    @field_validator("layers")
    @classmethod
    def _ascending(cls, layers: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(sorted(set(layers)))

    @property
    def has_states(self) -> bool:
        return self.last_hidden or bool(self.layers)

    def lacks(self, other: "Contents") -> list[str]:
        """What `other` holds and this does not, in words."""
        checks = [
            (other.top_k > self.top_k, f"top_k {other.top_k}"),
            (other.min_p < self.min_p, f"min_p {other.min_p:g}"),
            *((value not in self.temperatures, f"temperature {value:g}") for value in other.temperatures),
            (other.last_hidden and not self.last_hidden, "the last hidden state"),
            *((layer not in self.layers, f"layer {layer}") for layer in other.layers),
            (other._all_positions and not self._all_positions, "states at all positions"),
            (other._full_layers and self.layer_dtype == "int8", "layers in bfloat16"),
        ]
        return [words for lacking, words in checks if lacking]

    @property
    def _all_positions(self) -> bool:
        return self.has_states and self.positions == "all"

    @property
    def _full_layers(self) -> bool:
        return bool(self.layers) and self.layer_dtype == "bfloat16"


class CacheSettings(Contents):
    """What the cache holds beyond the arms' needs, and where it is."""

    path: str | None = None
    """A finished cache to train from, in place of `data` and `teacher`."""
    part_tokens: int | None = Field(None, gt=0)
    """Tokens in one part. By default, derived from the corpus and the teacher's size."""

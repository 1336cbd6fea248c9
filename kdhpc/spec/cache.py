"""The `cache` section of a job file."""

from typing import Literal

from pydantic import Field, PositiveFloat

from kdhpc.spec.base import Settings


class Contents(Settings):
    """What is stored for each conversation."""

    top_k: int = Field(128, gt=0, le=32767)
    """The most entries for one supervised token."""
    min_p: float = Field(1e-4, ge=0, lt=1)
    """Entries below this probability go to the tail. The likeliest is always kept."""
    temperatures: tuple[PositiveFloat, ...] = (1.0,)
    """Temperatures at which entries and tail are exact. The arms' own are added."""
    last_hidden: bool = False
    """Store the last hidden state and the head, which give the exact distribution."""
    layers: tuple[int, ...] = ()
    """Store these decoder layers' outputs, counted from 0; -1 is the embeddings."""
    positions: Literal["supervised", "all"] = "supervised"
    """Store states where a supervised token is predicted, or at every token."""
    layer_dtype: Literal["bfloat16", "int8"] = "bfloat16"
    """The type of the layers' states. The last hidden state is always bfloat16."""


class CacheSettings(Contents):
    """What the cache holds beyond the arms' needs, and where it is."""

    path: str | None = None
    """A finished cache to train from, in place of `data` and `teacher`."""
    part_tokens: int | None = Field(None, gt=0)
    """Tokens in one part. By default, derived from the corpus and the teacher's size."""

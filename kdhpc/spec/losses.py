"""The terms of an arm's `loss`."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from kdhpc.errors import did_you_mean
from kdhpc.spec.base import Settings

DIVERGENCES = ("forward_kl", "reverse_kl", "jsd")
BUILT_IN = ("ce", *DIVERGENCES, "hidden")
Layer = Annotated[int, Field(ge=-1)]
_READS = {
    "ce": set(),
    "forward_kl": {"temperature", "exact"},
    "reverse_kl": {"temperature", "exact"},
    "jsd": {"temperature", "exact", "beta"},
    "hidden": {"layers", "distance"},
}


class LossTerm(Settings):
    """One term of a weighted sum. A bare number is its weight."""

    kind: str
    """`ce`, `forward_kl`, `reverse_kl`, `jsd`, `hidden`, or your own as `module:function`. By default, its name."""
    weight: float = Field(1, ge=0)
    """Its weight in the sum. A term of weight 0 is only logged."""
    temperature: float = Field(1, gt=0)
    """Softens teacher and student; the term is multiplied by its square."""
    exact: bool = False
    """Over the whole vocabulary, from cached last hidden states, in place of sparse targets."""
    beta: float = Field(0.5, gt=0, lt=1)
    """`jsd`: the teacher's share of the mixture."""
    layers: dict[Layer, Layer] = {}
    """`hidden`: student layer to teacher layer, counted from 0; -1 is the embeddings. By default, middle and last."""
    distance: Literal["l1", "mse", "cosine"] = "l1"
    """`hidden`: how states are compared."""
    options: dict[str, Any] = {}
    """For your own function, which finds them in `term.options`."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.kind not in BUILT_IN and not self.is_plugin:
            raise ValueError(f"unknown loss '{self.kind}'. {did_you_mean(self.kind, BUILT_IN)}")
        reads = _READS.get(self.kind, {"temperature", "exact", "options"})
        for key in sorted(self.model_fields_set - {"kind", "weight"} - reads):
            raise ValueError(f"'{key}' means nothing to the loss '{self.kind}'.")
        return self

    @property
    def is_plugin(self) -> bool:
        return ":" in self.kind

    @property
    def reads_distribution(self) -> bool:
        return self.kind in DIVERGENCES or self.is_plugin


def spell_out(terms: Any) -> Any:
    """`{ce: 1}` as `{ce: {kind: ce, weight: 1}}`."""
    if not isinstance(terms, dict):
        return terms
    return {
        name: {"kind": name, **(term if isinstance(term, dict) else {"weight": term})} for name, term in terms.items()
    }

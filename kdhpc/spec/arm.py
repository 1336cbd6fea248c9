"""One entry under `arms`, and how `seeds` and `sweep` expand it."""

import itertools
import re
from collections.abc import Iterator
from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from kdhpc.spec.base import Settings
from kdhpc.spec.cache import Contents
from kdhpc.spec.load import merged, with_setting
from kdhpc.spec.losses import LossTerm, spell_out
from kdhpc.spec.models import StudentSettings
from kdhpc.spec.train import UNKEYED, TrainSettings

UNTRAINED = "untrained"


class Arm(Settings):
    """One student, loss and schedule."""

    loss: dict[str, LossTerm] = Field(min_length=1)
    """Terms by name, such as `{ce: 0.1, forward_kl: 1}`."""
    student: StudentSettings
    """Laid over the job's `student`."""
    train: TrainSettings = TrainSettings()
    """Laid over the job's `train`."""
    seeds: list[int] = []
    """One arm for each, named `NAME-seed0` and so on."""
    sweep: dict[str, list[Any]] = {}
    """One arm for each combination, such as `{train.lr: [1e-5, 3e-5]}`."""
    resources: str | None = None
    """A resource profile of the site file."""
    task: str | None = None
    """Your own task, as `module:Class`."""

    _terms = field_validator("loss", mode="before")(spell_out)

    @model_validator(mode="after")
    def _learns(self) -> Self:
        if not any(term.weight for term in self.loss.values()):
            raise ValueError("every term of 'loss' has weight 0.")
        return self

    @classmethod
    def suggest(cls, key: str) -> str:
        for section, schema in (("train", TrainSettings), ("student", StudentSettings), ("loss.NAME", LossTerm)):
            if key in schema.model_fields:
                return f"Did you mean '{section}.{key}'?"
        return super().suggest(key)

    @property
    def temperatures(self) -> list[float]:
        """Those at which it reads sparse targets."""
        return sorted({term.temperature for term in self.loss.values() if term.reads_distribution and not term.exact})

    @property
    def reads_last_hidden(self) -> bool:
        return any(term.exact for term in self.loss.values())

    @property
    def teacher_layers(self) -> list[int]:
        return sorted({layer for term in self.loss.values() for layer in term.layers.values()})

    @property
    def reads_cache(self) -> bool:
        return bool(self.temperatures or self.reads_last_hidden or self.teacher_layers or self.task)

    @property
    def plugins(self) -> list[str]:
        return [term.kind for term in self.loss.values() if term.is_plugin] + ([self.task] if self.task else [])

    def needs(self, stored: Contents) -> Contents:
        """What it reads of a cache that is stored as `stored` says."""
        sparse = {"top_k": stored.top_k, "min_p": stored.min_p, "temperatures": self.temperatures}
        layers = {"layers": self.teacher_layers, "layer_dtype": stored.layer_dtype}
        wanted = (sparse if self.temperatures else {}) | (layers if self.teacher_layers else {})
        return Contents.model_validate({"last_hidden": self.reads_last_hidden, **wanted})

    def keyed(self, *unkeyed: str) -> dict[str, Any]:
        # The student's weights are keyed by what they are, not by where they come from.
        sections = {
            "student": self.student.keyed("model", "arm", "revision", "trust_remote_code"),
            "train": self.train.keyed(*UNKEYED),
        }
        return super().keyed("seeds", "sweep", "resources", *unkeyed) | sections


def without_seed(name: str, arm: Arm) -> str:
    """The name that the seeds of one arm share."""
    return name.removesuffix(f"-seed{arm.train.seed}") if arm.seeds else name


def expand(name: str, arm: dict[str, Any], job: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """The arms that one entry stands for, each with the job's `student` and `train` under its own."""
    if name == UNTRAINED or not re.fullmatch(r"[^./\-\x00-\x1f][^/\x00-\x1f]{0,99}", name):
        raise ValueError(f"arms: '{name}' cannot name an arm: it is reserved, or is no plain folder name.")
    student = job.get("student") or {}
    if isinstance(student, dict) and isinstance(arm.get("student"), dict) and {"model", "arm"} & set(arm["student"]):
        student = {key: value for key, value in student.items() if key not in ("model", "arm", "revision")}
    arm = merged({"student": student, "train": job.get("train") or {}}, arm)
    sweep, seeds = arm.get("sweep") or {}, arm.get("seeds")
    axes = {**sweep, **({"train.seed": seeds} if seeds else {})} if isinstance(sweep, dict) else None
    if axes is None or not all(isinstance(values, list) and values for values in axes.values()):
        raise ValueError(f"arms.{name}: 'seeds', and each setting under 'sweep', must be a list of values.")
    for values in itertools.product(*axes.values()):
        variant, words = arm, [name]
        for dotted, value in zip(axes, values, strict=True):
            variant = with_setting(variant, str(dotted), value)
            words.append(re.sub(r"[^\w.+-]+", "_", f"{str(dotted).rpartition('.')[2]}{value}"))
        yield "-".join(words), variant

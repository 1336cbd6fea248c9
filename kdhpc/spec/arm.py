"""One entry under `arms`, and how `seeds` and `sweep` expand it."""

import itertools
import re
from collections.abc import Iterator
from typing import Any, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from kdhpc.spec.decision import DecisionSettings, ThinkSettings
from kdhpc.spec.on_policy import OnPolicySettings
from kdhpc.spec.sections import (
    UNKEYED,
    Contents,
    DataSettings,
    LossTerm,
    StudentSettings,
    TeacherSettings,
    TrainSettings,
    spell_out,
)
from kdhpc.spec.settings import Settings, merged, with_setting

UNTRAINED, TEACHER = "untrained", "teacher"  # rows of the report
LORA_LR = 2e-4  # an adapter starts at zero, and barely moves at the rate that suits whole weights


def _with_default_rate(train: TrainSettings, lr: float) -> TrainSettings:
    changed = train.model_copy(update={"lr": lr})
    changed.model_fields_set.remove("lr")  # the job has still not named it
    return changed


class Arm(Settings):
    """One student, loss and schedule."""

    loss: dict[str, LossTerm] = Field(min_length=1)
    """Terms by name, such as `{ce: 0.1, forward_kl: 1}`. On-policy arms default to `reverse_kl`, decisions to `ce`."""
    student: StudentSettings
    """Laid over the job's `student`."""
    train: TrainSettings = Field(TrainSettings(), validate_default=True)
    """Laid over the job's `train`."""
    seeds: list[int] = []
    """One arm for each, named `NAME-seed0` and so on."""
    sweep: dict[str, list[Any]] = {}
    """One arm for each combination, such as `{train.lr: [1e-5, 3e-5]}`."""
    resources: str | None = None
    """A resource profile of the site file."""
    on_policy: OnPolicySettings | None = None
    """Learn on the student's own samples. `{}` turns it on with its defaults."""
    teacher: TeacherSettings | None = None
    """For an on-policy arm, laid over the job's `teacher`."""
    data: DataSettings | None = None
    """For an on-policy arm, laid over the job's `data`."""
    think: ThinkSettings | None = None
    """For a decision arm: latent thinking."""
    decision: DecisionSettings | None = None
    """For a decision arm: the read-out."""
    task: str | None = None
    """Your own task, as `module:Class`."""

    _terms = field_validator("loss", mode="before")(spell_out)

    @field_validator("train")
    @classmethod
    def _rate_for_lora(cls, train: TrainSettings, info: ValidationInfo) -> TrainSettings:
        if (student := info.data.get("student")) and student.lora and "lr" not in train.model_fields_set:
            return _with_default_rate(train, LORA_LR)
        return train

    @model_validator(mode="after")
    def _learns(self) -> Self:
        if not any(term.weight for term in self.loss.values()):
            raise ValueError("every term of 'loss' has weight 0.")
        if self.on_policy is None and (self.teacher or self.data):
            raise ValueError("only an arm with 'on_policy' may name its own teacher or data; others share the cache.")
        if self.on_policy and not (self.teacher and self.data):
            raise ValueError("an on-policy arm needs a 'teacher' and 'data', its own or the job's.")
        if self.on_policy and any(term.kind == "hidden" for term in self.loss.values()):
            raise ValueError("an on-policy arm cannot have the loss 'hidden'.")
        if self.on_policy and self.data and self.on_policy.expected not in (None, *self.data.keep):
            raise ValueError(f"on_policy.expected: add the column '{self.on_policy.expected}' to data.keep.")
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
        return not self.on_policy and bool(self.task or any(term.kind != "ce" for term in self.loss.values()))

    @property
    def plugins(self) -> list[str]:
        losses = [term.kind for term in self.loss.values() if term.is_plugin]
        return [*losses, *([self.task] if self.task else []), *(self.on_policy.plugins if self.on_policy else [])]

    @property
    def has_default_lora_rate(self) -> bool:
        return bool(self.student.lora) and "lr" not in self.train.model_fields_set

    def with_first_lora_rate(self) -> "Arm":
        """With the default of version 0.1.0, which had one rate for adapters and whole weights."""
        return self.model_copy(update={"train": _with_default_rate(self.train, TrainSettings().lr)})

    def with_default_layers(self, student_layers: int, teacher_layers: int) -> "Arm":
        pairs = {(student_layers - 1) // 2: (teacher_layers - 1) // 2, student_layers - 1: teacher_layers - 1}
        loss = {
            name: term.model_copy(update={"layers": term.layers or pairs}) if term.kind == "hidden" else term
            for name, term in self.loss.items()
        }
        return self.model_copy(update={"loss": loss})

    def needs(self, stored: Contents) -> Contents:
        """What it reads of a cache that is stored as `stored` says."""
        sparse = {"top_k": stored.top_k, "min_p": stored.min_p, "temperatures": self.temperatures}
        layers = {"layers": self.teacher_layers, "layer_dtype": stored.layer_dtype}
        wanted = (sparse if self.temperatures else {}) | (layers if self.teacher_layers else {})
        return Contents.model_validate({"last_hidden": self.reads_last_hidden, **wanted})

    def keyed(self, *unkeyed: str) -> dict[str, Any]:
        # Weights and data are keyed by what they are, not by where they come from.
        sections = {
            "student": self.student.keyed("model", "arm", "revision", "trust_remote_code"),
            "train": self.train.keyed(*UNKEYED),
        } | ({"think": self.think.keyed("eval_passes")} if self.think else {})
        return super().keyed("seeds", "sweep", "resources", "teacher", "data", *unkeyed) | sections


def without_seed(name: str, arm: Arm) -> str:
    """The name that the seeds of one arm share."""
    return name.removesuffix(f"-seed{arm.train.seed}") if arm.seeds else name


def _over_the_job(arm: dict[str, Any], job: dict[str, Any]) -> dict[str, Any]:
    on_policy = arm.get("on_policy") is not None
    inherited = {}
    for name in ("student", "train", *(("teacher", "data") if on_policy else ())):
        section, own = job.get(name), arm.get(name)
        if isinstance(section, dict):
            # What says where the job's model or data is must not qualify the arm's own.
            moved = isinstance(own, dict) and any(
                own.get(k, section.get(k)) != section.get(k) for k in ("model", "path")
            )
            inherited[name] = {k: v for k, v in section.items() if not (moved and k in ("revision", "eval_path"))}
    if "loss" not in arm and (on_policy or arm.get("task") or job.get("task") == "decision"):
        inherited["loss"] = {"reverse_kl" if on_policy else "ce": 1}
    return merged(inherited, arm)


def expand(name: str, arm: dict[str, Any], job: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """The arms that one entry stands for, each with the job's sections under its own."""
    if name in (UNTRAINED, TEACHER) or not re.fullmatch(r"[^./\-\x00-\x1f][^/\x00-\x1f]{0,99}", name):
        raise ValueError(f"arms: '{name}' cannot name an arm: it is reserved, or is no plain folder name.")
    arm = _over_the_job(arm, job)
    sweep, seeds = arm.get("sweep") or {}, arm.get("seeds")
    axes = {**sweep, **({"train.seed": seeds} if seeds else {})} if isinstance(sweep, dict) else None
    if axes is None or not all(isinstance(values, list) and values for values in axes.values()):
        raise ValueError(f"arms.{name}: 'seeds', and each setting under 'sweep', must be a list of values.")
    if seeds and "train.seed" in sweep:
        raise ValueError(f"arms.{name}: give the seeds under 'seeds' or under 'sweep', not both.")
    for dotted in sorted({f"train.{key}" for key in UNKEYED} & set(sweep)):
        raise ValueError(f"arms.{name}.sweep: '{dotted}' does not change an arm's result, so it would give one arm.")
    for values in itertools.product(*axes.values()):
        variant, words = arm, [name]
        for dotted, value in zip(axes, values, strict=True):
            variant = with_setting(variant, str(dotted), value)
            words.append(re.sub(r"[^\w.+-]+", "_", f"{str(dotted).rpartition('.')[2]}{value}"))
        yield "-".join(words), variant
